from types import SimpleNamespace

import pytest

from meshfleet.fleets import roster as module
from meshfleet.fleets.roster import Roster, put_capability
from meshfleet.ledger.writer import open_ledger
from meshfleet.model.records import Fleet
from meshfleet.model.roster import Capability
from meshfleet.model.settings import Settings


async def test_the_index_is_bounded_and_follows_commits_only(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "KEPT", 3)
    async with open_ledger(str(tmp_path / "ledger.db")) as ledger:
        roster = Roster(SimpleNamespace(ledger=ledger, store=ledger.store))

        def register(tx, agent_id, fleet_id, skill="sql"):
            fields = {"role": "r", "skills": [skill], "registered_at": 1}
            put_capability(tx, Capability(agent_id=agent_id, fleet_id=fleet_id, **fields))
            roster.touch(agent_id)

        async def ids(task, fleet_id=None):
            return [match.agent_id for match in await roster.route(task, 99, fleet_id, Settings(), ".")]

        def fill(tx):
            tx.put_fleet(Fleet(id="live", status="running", created_at=1))
            register(tx, "first", "live", "oboe")
            for number in range(8):
                register(tx, f"a{number}", f"old{number}")

        def fail(tx):
            register(tx, "first", "live", "flute")
            raise ValueError

        def prune(tx):
            tx.execute("DELETE FROM capabilities WHERE agent_id > 'a1' AND agent_id < 'b'")
            tx.topics.add("roster")

        await ledger.write(fill)
        assert await ids("sql") == ["a5", "a6", "a7"]
        assert await ids("sql", "old0") == ["a0"]
        with pytest.raises(ValueError):
            await ledger.write(fail)
        assert (await ids("oboe"), await ids("flute")) == (["first"], [])
        await ledger.write(prune)
        assert await ids("sql") == ["a0", "a1"]
