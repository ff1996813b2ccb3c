"""The store's format, and opening a file that holds it."""

import sqlite3

from meshfleet.model.errors import StorageError

APPLICATION_ID = 0x4D464C54  # "MFLT"

# `data` is always a record's msgspec JSON snapshot. The other columns repeat what indexes need of it.
_VERSION_1 = """
CREATE TABLE meta (key TEXT PRIMARY KEY, value) WITHOUT ROWID;

-- So that health checks count nothing, and a cursor is never issued twice, even after a prune.
CREATE TABLE counters (name TEXT PRIMARY KEY, present INTEGER DEFAULT 0, issued INTEGER DEFAULT 0) WITHOUT ROWID;
INSERT INTO counters (name) VALUES ('fleets'), ('agents'), ('capabilities'), ('messages'), ('events');

CREATE TABLE fleets (
    id TEXT PRIMARY KEY, created_at INTEGER NOT NULL, status TEXT NOT NULL, name TEXT COLLATE NOCASE,
    cwd TEXT NOT NULL, parent_fleet_id TEXT, data BLOB NOT NULL
);
CREATE INDEX fleets_by_age ON fleets (created_at);
CREATE INDEX fleets_by_status ON fleets (status, created_at);
CREATE INDEX fleets_by_cwd ON fleets (cwd, created_at);
CREATE INDEX fleets_by_cwd_and_status ON fleets (cwd, status, created_at);
CREATE INDEX fleets_by_name ON fleets (name, created_at) WHERE name IS NOT NULL;
CREATE INDEX fleets_by_parent ON fleets (parent_fleet_id) WHERE parent_fleet_id IS NOT NULL;

CREATE TABLE agents (
    id TEXT PRIMARY KEY, fleet_id TEXT NOT NULL, position INTEGER NOT NULL, status TEXT NOT NULL,
    name TEXT COLLATE NOCASE, role TEXT COLLATE NOCASE, ended INTEGER, data BLOB NOT NULL
);
CREATE INDEX agents_by_position ON agents (fleet_id, position);
CREATE INDEX agents_by_status ON agents (fleet_id, status);

CREATE TABLE needs (agent_id TEXT, dependency_id TEXT, PRIMARY KEY (agent_id, dependency_id)) WITHOUT ROWID;
CREATE INDEX needs_by_dependency ON needs (dependency_id);

-- Long texts stand apart from the snapshots, which are rewritten at every move.
-- An output is either in `output`, or in the folder of the run that `output_run` names.
CREATE TABLE turns (
    agent_id TEXT NOT NULL, turn INTEGER NOT NULL, output_run INTEGER, output BLOB, prompt TEXT NOT NULL,
    UNIQUE (agent_id, turn)
);
CREATE TABLE personas (agent_id TEXT PRIMARY KEY, data BLOB NOT NULL);

CREATE TABLE messages (seq INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, fleet_id TEXT NOT NULL, data BLOB NOT NULL);
CREATE INDEX messages_by_fleet ON messages (fleet_id);

-- One row for each message that a recipient has not acknowledged. `latest` is the greatest timestamp
-- in the inbox so far, which unlike the timestamps themselves never falls. `asks` marks a question.
CREATE TABLE inboxes (
    inbox TEXT, seq INTEGER, latest INTEGER NOT NULL, asks INTEGER NOT NULL, delivered_at INTEGER,
    PRIMARY KEY (inbox, seq)
) WITHOUT ROWID;
CREATE INDEX unread_questions ON inboxes (inbox, seq) WHERE asks AND delivered_at IS NULL;

CREATE TABLE receipts (
    message_id TEXT, agent_id TEXT, action TEXT, data BLOB NOT NULL, PRIMARY KEY (message_id, agent_id, action)
) WITHOUT ROWID;

CREATE TABLE councils (
    message_id TEXT PRIMARY KEY, fleet_id TEXT NOT NULL, status TEXT NOT NULL, deadline INTEGER, data BLOB NOT NULL
);
CREATE INDEX open_councils ON councils (deadline) WHERE status = 'open';

CREATE TABLE capabilities (agent_id TEXT PRIMARY KEY, fleet_id TEXT NOT NULL, data BLOB NOT NULL);
CREATE INDEX capabilities_by_fleet ON capabilities (fleet_id);

CREATE TABLE outcomes (
    agent_id TEXT, capability_key TEXT, successes INTEGER NOT NULL, failures INTEGER NOT NULL,
    PRIMARY KEY (agent_id, capability_key)
) WITHOUT ROWID;

CREATE TABLE templates (name TEXT, version INTEGER, data BLOB NOT NULL, PRIMARY KEY (name, version));

CREATE TABLE events (seq INTEGER PRIMARY KEY, fleet_id TEXT, data BLOB NOT NULL);
CREATE INDEX events_by_fleet ON events (fleet_id);

-- What a call with an idempotency key asked for, as a hash, and what it was told.
CREATE TABLE replies (
    key TEXT PRIMARY KEY, request BLOB NOT NULL, created_at INTEGER NOT NULL, data BLOB NOT NULL
) WITHOUT ROWID;
"""


def _counted(table: str, change: str, step: int) -> str:
    return f"""
    CREATE TRIGGER {table}_{change} AFTER {change} ON {table}
    BEGIN UPDATE counters SET present = present + {step} WHERE name = '{table}'; END;
    """


# Messages and events are counted in as their numbers are issued, a batch at a time.
_VERSION_1 += "".join(_counted(table, "INSERT", 1) for table in ("fleets", "agents", "capabilities"))
_VERSION_1 += "".join(
    _counted(table, "DELETE", -1) for table in ("fleets", "agents", "capabilities", "messages", "events")
)

# Script n takes a store from version n to n + 1. A released script never changes.
MIGRATIONS = [_VERSION_1]
SCHEMA_VERSION = len(MIGRATIONS)


def open_database(path: str) -> sqlite3.Connection:
    """Open or create the store. A newer, foreign or damaged file is refused and left as it is."""
    try:
        database = sqlite3.connect(path, isolation_level=None, cached_statements=512)
        try:
            _prepare(database, path)
        except BaseException:
            database.close()
            raise
    except sqlite3.Error as error:
        advice = "It is damaged: restore a copy, or move it away."
        if isinstance(error, sqlite3.OperationalError):
            advice = "Check the free space and the permissions there."
        raise StorageError(
            f"The ledger {path} cannot be opened: {error}. It was left as it is. {advice}"
        ) from None
    return database


def _prepare(database: sqlite3.Connection, path: str) -> None:
    version = 0
    if database.execute("SELECT count(*) FROM sqlite_master").fetchone()[0]:
        if database.execute("PRAGMA application_id").fetchone()[0] != APPLICATION_ID:
            raise StorageError(f"{path} is not a Meshfleet ledger. Move it away.")
        (version,) = database.execute("SELECT value FROM meta WHERE key = 'schema_version'").fetchone()
    if version > SCHEMA_VERSION:
        raise StorageError(
            f"The ledger {path} has schema_version {version}, and this Meshfleet reads up to "
            f"{SCHEMA_VERSION}. It was left as it is. Upgrade Meshfleet."
        )
    if version == 0:  # it writes, which must not keep a daemon from starting on a full disk
        database.execute("PRAGMA auto_vacuum = INCREMENTAL")
    database.executescript(
        """
        PRAGMA journal_mode = WAL;
        PRAGMA synchronous = FULL;
        PRAGMA fullfsync = ON;  -- on macOS, a plain fsync stops at the drive's cache
        PRAGMA journal_size_limit = 8388608;
        PRAGMA temp_store = MEMORY;
        """
    )
    for reached, script in enumerate(MIGRATIONS[version:], start=version + 1):
        database.executescript(
            f"""
            BEGIN; {script}
            PRAGMA application_id = {APPLICATION_ID};
            INSERT OR REPLACE INTO meta VALUES ('schema_version', {reached});
            COMMIT;
            """
        )
