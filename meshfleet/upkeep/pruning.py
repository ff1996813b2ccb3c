"""Deleting old history. A fleet goes with all that it spawned, or not at all.

The ledger is sound after each step, and the records go before their files. So a prune may be cut short
anywhere, and the next one finishes it.
"""

import contextlib
import functools
import glob
import os
import shutil
from collections.abc import Iterable

import msgspec
import trio

from meshfleet.fleets import merging, worktrees
from meshfleet.fleets.git import Git, GitError, name_some
from meshfleet.fleets.mesh import Mesh
from meshfleet.fleets.moves import tree
from meshfleet.fleets.sponsor import Environment
from meshfleet.ledger.store import Store, Transaction
from meshfleet.mail.addresses import inbox_of
from meshfleet.model.errors import Refused
from meshfleet.model.home import Home
from meshfleet.model.mail import Message
from meshfleet.model.records import Agent, Record, now
from meshfleet.upkeep.reading import frozen_store
from meshfleet.upkeep.transfer import SCRATCH_PREFIX

BATCH = 200  # rows to a commit
VACUUM_PAGES = 500
SPARED_LISTED = 100
KEYS_KEPT_MS = 24 * 3_600_000  # a client may still repeat a call with its idempotency key

_TIMESTAMP = "json_extract(CAST(data AS TEXT), '$.timestamp')"


class Spared(Record):
    fleet_id: str
    why: str


class Pruned(Record, kw_only=True):
    fleets: int
    agents: int
    messages: int
    events: int
    worktrees: int
    spared: list[Spared]
    message: str


class Prune:
    def __init__(
        self, mesh: Mesh, environment: Environment, *, before: int, discard: bool, dry_run: bool
    ) -> None:
        self._mesh, self._store, self._environment = mesh, mesh.store, environment
        self._before, self._discard, self._dry_run = before, discard, dry_run
        self._bases: dict[str, Git] = {}
        self._result = Pruned(fleets=0, agents=0, messages=0, events=0, worktrees=0, spared=[], message="")

    async def run(self, only: str | None) -> Pruned:
        """Prune everything old enough, or only the tree under one fleet."""
        store, result = self._store, self._result
        tops = "SELECT id FROM fleets WHERE parent_fleet_id IS NULL AND created_at <= ? ORDER BY created_at"
        awaited = await trio.to_thread.run_sync(_with_awaited_mail, self._mesh.home)
        if only is None:
            await self._prune_strays()
        spared = 0
        for top in [only] if only else store.column(tops, self._before):
            await trio.lowlevel.checkpoint()
            fleet_ids = [fleet.id for fleet in tree(store, store.fleet(top))]
            try:
                if self._is_old(fleet_ids):
                    if awaited.intersection(fleet_ids):
                        raise Refused("An agent of a running fleet has not acknowledged mail from it.")
                    await self._prune_tree(fleet_ids)
            except (Refused, GitError) as reason:
                if (spared := spared + 1) <= SPARED_LISTED:
                    result.spared.append(Spared(top, str(reason)[:400]))
        if not self._dry_run:
            await self._free_space()
        result.message = (
            f"{'Would delete' if self._dry_run else 'Deleted'} {result.fleets} fleet(s), {result.agents} "
            f"agent(s), {result.messages} message(s) and {result.worktrees} branch(es). Spared {spared}."
        )
        return result

    def _is_old(self, fleet_ids: list[str]) -> bool:
        store = self._store
        _require_ended(store, fleet_ids)
        last_mail = f"SELECT {_TIMESTAMP} FROM messages WHERE fleet_id = ? ORDER BY seq DESC LIMIT 1"
        for fleet in map(store.fleet, fleet_ids):
            if max(fleet.completed_at or 0, store.value(last_mail, fleet.id) or 0) > self._before:
                return False
            voting = "SELECT 1 FROM councils WHERE status = 'open' AND deadline > ? AND fleet_id = ?"
            if store.value(voting, now(), fleet.id):
                raise Refused("It has an open council whose deadline is still to come.")
        return True

    async def _prune_tree(self, fleet_ids: list[str]) -> None:
        store, result = self._store, self._result
        agents = [agent for fleet_id in fleet_ids for agent in store.agents(fleet_id)]
        branches = await self._clear_worktrees(fleet_ids, agents)
        messages, events = (
            sum(store.value(f"SELECT count(*) FROM {table} WHERE fleet_id = ?", each) for each in fleet_ids)
            for table in ("messages", "events")
        )
        while not self._dry_run and not await self._mesh.ledger.write(lambda tx: _erase_some(tx, fleet_ids)):
            pass
        result.fleets += len(fleet_ids)
        result.agents += len(agents)
        result.messages += messages
        result.events += events
        result.worktrees += branches

    async def _clear_worktrees(self, fleet_ids: list[str], agents: list[Agent]) -> int:
        # A nested fleet's checkout is its spawner's worktree, which may be gone. Both have one repository.
        roots = {agent.checkout.path: agent.checkout.root for agent in agents if agent.checkout}
        found: list[tuple[Git, str, str]] = []
        unmerged: list[str] = []
        homeless: list[str] = []
        for agent in agents:
            if agent.checkout and agent.branch:
                root, path = agent.checkout.root, agent.checkout.path
                for _ in range(len(fleet_ids)):
                    root = roots.get(root, root)
                git = Git(root, self._environment.variables, self._environment.umask)
                if os.path.lexists(f"{root}/.git"):
                    self._bases[agent.checkout.base] = git
                    found.append((git, path, agent.branch))
                    if not self._discard and await merging.has_unmerged_work(git, path, agent.branch):
                        unmerged.append(agent.label)
                elif os.path.exists(path) and not self._discard:
                    raise Refused(f"Its repository {root} is gone, so {path} may be all that is left.")
                else:
                    homeless.append(path)
        if unmerged:
            raise Refused(f"It has unmerged work, by {name_some(unmerged, 5)}. Merge it, or discard it.")
        if not self._dry_run:
            for git, path, branch in found:
                _require_ended(self._store, fleet_ids)
                if not await merging.remove(git, path, branch, discard=self._discard):
                    raise Refused(f"{branch} has gained unmerged work.")
            await trio.to_thread.run_sync(_delete, [p + end for p in homeless for end in ("", ".link")])
        return len(found)

    async def _prune_strays(self) -> None:
        """What belongs to no fleet. None of it has an index of times, so a thread looks for it."""
        write, before = self._mesh.ledger.write, self._before

        def old(store: Store, table: str) -> list[int]:
            homeless = "(fleet_id IS NULL OR fleet_id NOT IN (SELECT id FROM fleets))"
            return store.column(f"SELECT seq FROM {table} WHERE {homeless} AND {_TIMESTAMP} <= ?", before)

        def find() -> tuple[list[int], list[int], list[str]]:
            with frozen_store(self._mesh.home) as store:
                expired = min(before, now() - KEYS_KEPT_MS)
                keys = store.column("SELECT key FROM replies WHERE created_at <= ?", expired)
                return old(store, "messages"), old(store, "events"), keys

        messages, events, keys = await trio.to_thread.run_sync(find)
        self._result.messages += len(messages)
        self._result.events += len(events)

        def erase(part: slice, tx: Transaction) -> None:
            for seq in messages[part]:
                _erase_messages(tx, "seq = ?", seq)
            tx.execute_many("DELETE FROM events WHERE seq = ?", zip(events[part]))
            tx.execute_many("DELETE FROM replies WHERE key = ?", zip(keys[part]))

        if not self._dry_run:
            for start in range(0, max(len(messages), len(events), len(keys)), BATCH):
                await write(functools.partial(erase, slice(start, start + BATCH)))

    async def _free_space(self) -> None:
        home = self._mesh.home
        await trio.to_thread.run_sync(_delete_leftovers, home)
        in_use = await trio.to_thread.run_sync(_bases_in_use, home) if self._bases else set()
        for base in self._bases.keys() - in_use:
            with contextlib.suppress(GitError):  # it only keeps one commit from `git gc`
                await worktrees.release(self._bases[base], base)
        left = None
        while left != (left := self._store.value("PRAGMA freelist_count")) and left:
            await self._mesh.ledger.write(_vacuum_some)
        self._store.value("PRAGMA wal_checkpoint(PASSIVE)")  # only then does the file shrink


def _require_ended(store: Store, fleet_ids: Iterable[str]) -> None:
    for fleet_id in fleet_ids:
        if store.value("SELECT status FROM fleets WHERE id = ?", fleet_id) == "running":
            raise Refused("It is running, or a fleet that it spawned is.")


def _with_awaited_mail(home: Home) -> set[str]:
    with frozen_store(home) as store:
        return set(
            store.column(
                "SELECT DISTINCT messages.fleet_id FROM fleets CROSS JOIN agents ON agents.fleet_id = fleets.id "
                "CROSS JOIN inboxes ON inbox = agents.id CROSS JOIN messages USING (seq) "
                "WHERE fleets.status = 'running'"
            )
        )


def _erase_some(tx: Transaction, fleet_ids: list[str]) -> bool:
    """Delete a batch of a tree's bulk, or if little is left, all the rest. Returns whether it is gone."""
    _require_ended(tx, fleet_ids)
    room = BATCH
    for fleet_id in fleet_ids:
        room -= _erase_messages(tx, "fleet_id = ? LIMIT ?", fleet_id, room)
        some = "SELECT seq FROM events WHERE fleet_id = ? LIMIT ?"
        room -= tx.execute(f"DELETE FROM events WHERE seq IN ({some})", fleet_id, room)
        with_output = (
            "SELECT DISTINCT agents.id FROM agents JOIN turns ON agent_id = id "
            "WHERE fleet_id = ? AND length(turns.output) > 4096 LIMIT ?"
        )
        for agent in map(tx.agent, tx.column(with_output, fleet_id, room)):
            tx.execute("UPDATE turns SET output = NULL, output_run = NULL WHERE agent_id = ?", agent.id)
            tx.put_agent(msgspec.structs.replace(agent, output=None, output_bytes=0))
            room -= 1
        if room == 0:
            return False
    for fleet_id in fleet_ids:
        # A capability that a caller registered for an outsider is a roster's entry, and not history.
        its_agents = "SELECT id FROM agents WHERE fleet_id = ?"
        for table in ("turns", "needs", "personas", "capabilities", "outcomes"):
            tx.execute(f"DELETE FROM {table} WHERE agent_id IN ({its_agents})", fleet_id)
        tx.execute("DELETE FROM agents WHERE fleet_id = ?", fleet_id)
        tx.execute("DELETE FROM fleets WHERE id = ?", fleet_id)
        tx.emit("fleet_pruned", None, pruned_fleet_id=fleet_id)
    tx.topics.add("roster")
    return True


def _erase_messages(tx: Transaction, where: str, *values: object) -> int:
    messages = list(tx.records(Message, f"SELECT data FROM messages WHERE {where}", *values))
    places = [(inbox_of(each, m.fleet_id), m.seq) for m in messages for each in m.addressees]
    tx.execute_many("DELETE FROM inboxes WHERE inbox = ? AND seq = ?", places)
    for table, column in (("receipts", "message_id"), ("councils", "message_id"), ("messages", "id")):
        tx.execute_many(f"DELETE FROM {table} WHERE {column} = ?", [(message.id,) for message in messages])
    return len(messages)


def _vacuum_some(tx: Transaction) -> None:
    # Python's sqlite3 takes one step of a statement that has no columns, and a step frees one page.
    for _ in range(VACUUM_PAGES):
        tx.execute("PRAGMA incremental_vacuum(1)")


def _bases_in_use(home: Home) -> set[str]:
    with frozen_store(home) as store:
        return set(
            store.column("SELECT DISTINCT json_extract(CAST(data AS TEXT), '$.checkout.base') FROM agents")
        )


def _delete_leftovers(home: Home) -> None:
    _delete(glob.glob(f"{glob.escape(home.path)}/{SCRATCH_PREFIX}*"))  # of an import that was killed
    # Listed before the ledger is read: an agent is in the ledger before it has a folder.
    names = os.listdir(home.runs) if os.path.isdir(home.runs) else []
    with frozen_store(home) as store:
        known = set(store.column("SELECT id FROM agents"))
    _delete(f"{home.runs}/{name}" for name in names if name.partition(".")[0] not in known)


def _delete(paths: Iterable[str]) -> None:
    for path in paths:
        if os.path.isdir(path) and not os.path.islink(path):
            shutil.rmtree(path, ignore_errors=True)
        elif os.path.lexists(path):
            os.unlink(path)
