import contextlib
import re
import shutil
import sqlite3
from pathlib import Path

import pytest
from harness import TestMesh

from meshfleet.model.home import Home
from meshfleet.upkeep import audit as module
from meshfleet.upkeep.audit import audit

TESTS = Path(__file__).parents[1]


def alter(table, field, value):
    return (
        f"UPDATE {table} SET data = CAST(json_set(CAST(data AS TEXT), '$.{field}', json('{value}')) AS BLOB)"
    )


NOUNS = {
    **{f"{noun}s": noun for noun in ("fleet", "agent", "message", "receipt", "template")},
    "councils": "ratification",
    "capabilities": "capability",
}
KEYS = {"receipts": "agent_id", "templates": "name", "fleets": "id"}
ERRORS = {
    **{f"{noun}.unreadable": f"UPDATE {table} SET data = x'7b'" for table, noun in NOUNS.items()},
    **{f"{n}.key_mismatch": alter(t, KEYS.get(t, "fleet_id"), '"other"') for t, n in NOUNS.items()},
    "store.damaged": "PRAGMA writable_schema = ON; UPDATE sqlite_master "
    "SET sql = replace(sql, '(created_at)', '(id)') WHERE name = 'fleets_by_age'",
    "counter.mismatch": "UPDATE counters SET present = 0",
    "counter.behind": "UPDATE counters SET issued = 0",
    "fleet.unknown_parent": "UPDATE fleets SET parent_fleet_id = 'gone'",
    "fleet.impossible_time": alter("fleets", "completed_at", 1),
    "agent.unknown_fleet": "DELETE FROM fleets",
    "agent.unknown_dependency": "INSERT INTO needs SELECT id, 'gone' FROM agents",
    "agent.impossible_time": alter("agents", "completed_at", 1),
    "agent.missing_turn": "DELETE FROM turns",
    "agent.missing_output": "UPDATE turns SET output = NULL, output_run = 1",
    "turn.unknown_agent": "DELETE FROM agents",
    "message.lost": "DELETE FROM inboxes",
    "message.ack_mismatch": alter("messages", "acknowledged", "true"),
    "inbox.unknown_message": "INSERT INTO inboxes VALUES ('x', 999, 0, 0, NULL)",
    "inbox.not_recipient": "INSERT INTO inboxes VALUES ('x', 1, 0, 0, NULL)",
    "inbox.acknowledged": "INSERT OR IGNORE INTO inboxes SELECT id, 1, 0, 0, NULL FROM agents",
    "receipt.unknown_message": "DELETE FROM messages",
    "receipt.not_recipient": alter("messages", "recipients", "[]"),
    "receipt.impossible_time": alter("receipts", "timestamp", 1),
    "ratification.unknown_message": "DELETE FROM messages",
    "ratification.impossible_time": alter("councils", "resolved_at", 1),
    "ratification.malformed": alter("councils", "quorum", 99),
}
WARNINGS = {
    "fleet.status_mismatch": alter("fleets", "status", '"running"') + ", status = 'running'",
    "message.unknown_agent": alter("messages", "from_agent_id", '"stranger"'),
    "message.unknown_fleet": alter("messages", "fleet_id", '"gone"') + ", fleet_id = 'gone'",
    "inbox.unknown_agent": "DELETE FROM agents; DELETE FROM turns",
    "receipt.unknown_agent": "DELETE FROM agents; DELETE FROM turns; DELETE FROM capabilities",
    "ratification.not_voter": alter("councils", "voters", '["x"]')
    + f"; {alter('councils', 'required_signoffs', '[]')}; {alter('councils', 'weights', 'null')}"
    + f"; {alter('councils', 'quorum', 1)}",
    "ratification.vote_changed": "INSERT INTO receipts SELECT message_id, agent_id, 'r-ack:2', "
    "CAST(replace(CAST(data AS TEXT), 'r-ack:1', 'r-ack:2') AS BLOB) FROM changed",
    "ratification.status_mismatch": "DELETE FROM receipts WHERE action = 'r-ack'",
}


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    """A store with every kind of record, and no finding."""
    folder = tmp_path_factory.mktemp("audit")
    with contextlib.closing(TestMesh(folder)) as mesh:
        mesh.call("import_ledger", path=str(TESTS / "fixtures/ledgers/v0.15"))
        with contextlib.closing(sqlite3.connect(mesh.home / "ledger.db")) as database:
            database.execute("VACUUM INTO ?", [str(folder / "ledger.db")])
    change(folder, "CREATE TABLE changed AS SELECT * FROM receipts WHERE action = 'r-ack:1'")
    change(folder, "DELETE FROM receipts WHERE action IN ('r-ack:1', 'r-decline')")
    assert audit(Home(str(folder))).findings == []
    return folder / "ledger.db"


def change(folder, script):
    with contextlib.closing(sqlite3.connect(folder / "ledger.db")) as database:
        database.executescript(script)


@pytest.mark.parametrize("check", [*ERRORS, *WARNINGS])
def test_each_check_can_fail(sound, tmp_path, check):
    shutil.copy(sound, tmp_path)
    change(tmp_path, (ERRORS | WARNINGS)[check])
    verdict = audit(Home(str(tmp_path)))
    severity = "error" if check in ERRORS else "warning"
    assert (severity, check) in {(finding.severity, finding.check) for finding in verdict.findings}
    assert verdict.ok == (check in WARNINGS)


def test_no_check_goes_untested():
    assert set(re.findall(r'"([a-z]+\.[a-z_]+)"', Path(module.__file__).read_text())) <= {*ERRORS, *WARNINGS}


def test_overwritten_pages_are_a_finding_and_no_crash(sound, tmp_path):
    data = sound.read_bytes()
    (tmp_path / "ledger.db").write_bytes(data[: len(data) // 2].ljust(len(data), b"\xaa"))
    assert audit(Home(str(tmp_path))).findings[0].check == "store.damaged"
