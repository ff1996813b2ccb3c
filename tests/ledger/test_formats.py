"""A store of each released format opens, whole."""

import contextlib
import sqlite3
from pathlib import Path

import pytest

from meshfleet.ledger.schema import SCHEMA_VERSION, open_database

LEDGERS = Path(__file__).parents[1] / "fixtures" / "ledgers"


def structure(path):
    with contextlib.closing(open_database(str(path))) as database:
        return database.execute("SELECT type, name, sql FROM sqlite_master ORDER BY name").fetchall()


@pytest.mark.parametrize("version", range(1, SCHEMA_VERSION + 1))
def test_a_released_store_opens_whole(mesh, version):
    mesh.home.mkdir()
    with contextlib.closing(sqlite3.connect(mesh.home / "ledger.db")) as database:
        database.executescript((LEDGERS / f"meshfleet-{version}.sql").read_text())
    assert structure(mesh.home / "ledger.db") == structure(mesh.root / "new.db")

    audit = mesh.call("verify_ledger")
    assert audit["findings"] == []
    assert audit["counts"] == {"fleets": 1, "agents": 3, "messages": 3, "receipts": 2, "ratifications": 1}
    waited = mesh.call("wait_fleet", fleet_id="release")
    assert [result["status"] for result in waited["results"]] == ["complete", "failed", "skipped"]
    assert (waited["results"][0]["usage"]["cost_usd"], waited["questions"][0]["payload"]) == (0.02, "Ship?")
    assert mesh.call("read_output", agent_id="audit", turn=1)["output"] == "Audited: naïve but sound."
    frozen, proposal = mesh.call("get_inbox", agent_id="ship")["messages"]
    assert frozen["payload"] == "Frozen"
    assert (
        mesh.call("cast_vote", agent_id="ship", message_id=proposal["id"], approve=True)["status"]
        == "ratified"
    )
    assert mesh.call("route_work", description="encryption")["matches"][0]["successes"] == 1
    assert mesh.call("list_fleet_templates")["templates"][0]["name"] == "solo"
