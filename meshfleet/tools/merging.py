"""Reading and merging the work of agents that had worktrees."""

import collections
import contextlib
import functools
import graphlib
from collections.abc import Iterable
from typing import Annotated, NamedTuple

import msgspec

from meshfleet.fleets import merging, worktrees
from meshfleet.fleets.access import may_edit
from meshfleet.fleets.git import Git, GitError, name_some
from meshfleet.fleets.launching import git_for
from meshfleet.ledger.lookup import find_agent
from meshfleet.ledger.store import Store, encode
from meshfleet.model.errors import InvalidRequest, Refused
from meshfleet.model.paging import REPLY_BYTES, excerpt, page
from meshfleet.model.records import Agent, Checkout, Fleet, Record
from meshfleet.model.spec import Arguments
from meshfleet.model.states import ACTIVE
from meshfleet.tools.caller import Caller
from meshfleet.tools.registry import Count, Id, operation

LISTED = 100  # of each list in a reply
# An offset is an agent's position times this, plus a place in its patch, so a page costs one agent's diff.
PATCH_SPAN = 2**40


class Work(NamedTuple):
    agent: Agent
    checkout: Checkout
    branch: str
    start: str


def _work_in(store: Store, fleet: Fleet, named: Iterable[str] | None) -> list[Work]:
    """The branches of the agents named, or of all that have begun."""
    everyone = store.agents(fleet.id)
    if not any(agent.checkout for agent in everyone):
        raise Refused(f"Fleet {fleet.id} had no worktrees, so its agents' edits are in place already.")
    work = {
        agent.id: Work(agent, agent.checkout, agent.branch, agent.checkout.start)
        for agent in everyone
        if agent.checkout and agent.branch and agent.checkout.start
    }
    if named is None:
        return list(work.values())
    chosen = {agent.id: agent for agent in (find_agent(store, given, [fleet.id]) for given in named)}
    if strangers := [agent.label for agent in chosen.values() if agent.id not in work]:
        raise InvalidRequest(f"{name_some(strangers)}: no branch in fleet {fleet.id}. See fleet_status.")
    return [work[agent_id] for agent_id in chosen]


class DiffFleet(Arguments):
    fleet_id: Id
    agent_id: Id | None = None
    offset: Count = 0
    limit: Annotated[int, msgspec.Meta(ge=1000, le=2**23)] = REPLY_BYTES


class Diff(Record):
    fleet_id: str
    diff: str
    next_offset: int | None = None


@operation(DiffFleet, waits=True, read_only=True)
async def diff_fleet(caller: Caller, args: DiffFleet) -> Diff:
    """What each agent changed in its worktree, as patches. For more, pass next_offset as offset.

    Each patch follows a `#` line that names the agent and its branch. It holds what was committed when
    the agent last ended, without its dependencies' work. `limit` is the size of a page in bytes.
    """
    fleet = caller.fleet(args.fleet_id)
    first, skipped = divmod(args.offset, PATCH_SPAN)
    reply, room = Diff(fleet.id, ""), args.limit
    for agent, checkout, branch, start in _work_in(
        caller.store, fleet, [args.agent_id] if args.agent_id else None
    ):
        if agent.position < first:
            continue
        offset = skipped if agent.position == first else 0
        if room < args.limit // 10:
            reply.next_offset = agent.position * PATCH_SPAN
            break
        data, size = await merging.diff(git_for(checkout, caller.environment), branch, start, offset, room)
        title = (
            f"# {' '.join(agent.label.split())} ({agent.status}): {branch}\n" if size and not offset else ""
        )
        text, used = excerpt(data, room, last=offset + len(data) >= size)
        reply.diff += title + text
        room -= len(encode(title + text))
        if offset + used < size:
            reply.next_offset = agent.position * PATCH_SPAN + offset + used
            break
    return reply


class MergeFleet(Arguments):
    fleet_id: Id
    agent_ids: Annotated[list[Id], msgspec.Meta(description="Default: all that completed")] | None = None
    dry_run: bool = False
    markers: Annotated[bool, msgspec.Meta(description="Write conflicts into the files")] = False
    again: Annotated[bool, msgspec.Meta(description="Redo a merge that was undone")] = False


class Conflict(Record):
    agent_id: str
    agent: str
    branch: str
    files: list[str]


class Merged(Record, kw_only=True):
    ok: bool  # nothing conflicts
    applied: bool
    fleet_id: str
    merged: list[str]  # agents' names, like the next two
    already_merged: list[str] = []
    left_out: list[str] = []
    conflicts: list[Conflict] = []
    files: list[str] = []
    diffstat: str | None = None
    message: str


@operation(MergeFleet, waits=True)
async def merge_fleet(caller: Caller, args: MergeFleet) -> Merged:
    """Apply agents' branches to the checkout as uncommitted changes. A conflict is named, and changes nothing.

    A repeat brings only what is new. See [worktrees.md](worktrees.md#merging).
    """
    store, fleet = caller.store, caller.managed_fleet(args.fleet_id)
    if caller.agent and not may_edit(caller.agent):
        raise Refused("A merge changes files, which needs edit access. Report the branches instead.")
    work = _work_in(store, fleet, args.agent_ids)
    left_out: list[str] = []
    if args.agent_ids is None:
        work = [each for each in work if each.agent.status == "complete"]
        others = (agent for agent in store.agents(fleet.id) if agent.status != "complete")
        left_out = [agent.label for agent in others if agent.diffstat or agent.status in ACTIVE]
    elif busy := [each.agent.label for each in work if each.agent.status in ACTIVE]:
        raise Refused(f"{name_some(busy)}: still at work. Use wait_fleet first.")
    # In the order given, but a dependency before the branches that contain it.
    chosen = {each.agent.id: each for each in work}
    order = graphlib.TopologicalSorter({each.agent.id: each.agent.depends_on for each in work}).static_order()
    work = [chosen[agent_id] for agent_id in order if agent_id in chosen]

    environment = caller.sponsor().environment
    by_root: dict[str, list[Work]] = collections.defaultdict(list)
    for each in work:
        by_root[each.checkout.root].append(each)

    async def merge_all(dry_run: bool) -> list[merging.Merge]:
        return [
            await merging.merge(
                git_for(group[0].checkout, environment),
                {each.checkout.base for each in group},
                [each.branch for each in group],
                dry_run=dry_run,
                markers=args.markers,
                again=args.again,
            )
            for group in by_root.values()
        ]

    # With several repositories, a conflict in the last must leave the first as it was too.
    results = await merge_all(dry_run=args.dry_run or len(by_root) > 1)
    blocked = not args.markers and any(result.conflicts for result in results)
    applied = not (args.dry_run or blocked)
    if applied and len(by_root) > 1:
        results = await merge_all(dry_run=False)
        applied = all(result.applied for result in results)
    if applied:
        for root in by_root:
            await _commit_for_parent(caller, fleet, Git(root, environment.variables, environment.umask))
        for agent, checkout, branch, _ in work:
            with contextlib.suppress(GitError):  # the merge is done, and a prune will name the trouble
                idle = functools.partial(_is_idle, store, agent)
                await merging.put_away(git_for(checkout, environment), checkout.path, branch, idle)
    return _report(fleet, work, results, left_out, applied=applied)


def _is_idle(store: Store, agent: Agent) -> bool:
    """Fleets that an agent spawned work in its worktree, or merge into it."""
    spawned = any(child.parent_agent_id == agent.id for child in store.children(agent.fleet_id))
    return not spawned and store.agent(agent.id).status not in ACTIVE


async def _commit_for_parent(caller: Caller, fleet: Fleet, git: Git) -> None:
    """Work merged into an ended agent's worktree joins its branch, which nothing else would see to."""
    store = caller.store
    for parent in [store.agent(f.parent_agent_id) for f in store.lineage(fleet) if f.parent_agent_id]:
        checkout = parent.checkout
        ours = checkout and checkout.path == git.root and parent.status not in ACTIVE
        if ours and checkout and checkout.start and parent.branch:
            message = f"{parent.label}: merge fleet {fleet.id}"
            stat = await worktrees.commit_work(git, git.root, parent.branch, checkout.start, message)
            break
    else:
        return
    await caller.mesh.ledger.write(
        lambda tx: tx.put_agent(msgspec.structs.replace(tx.agent(parent.id), diffstat=stat))
    )


def _report(
    fleet: Fleet, work: list[Work], results: list[merging.Merge], left_out: list[str], *, applied: bool
) -> Merged:
    places = dict.fromkeys(each.checkout.root for each in work)
    owner = {each.branch: each.agent for each in work}
    conflicts = [
        Conflict(owner[branch].id, owner[branch].label, branch, _some(files))
        for result in results
        for branch, files in result.conflicts.items()
    ]
    files = [file for result in results for file in result.files]
    already = [owner[b].label for result in results for b in result.already_merged if owner[b].diffstat]
    merged = [owner[b].label for result in results for b in result.merged if owner[b].diffstat]

    clashing = name_some(_some(sorted({file for conflict in conflicts for file in conflict.files})))
    if conflicts and applied:
        message = f"Merged with conflicts in {clashing}. Resolve them there."
    elif conflicts:
        message = (
            f"Nothing was changed, because of conflicts in {clashing}. "
            "Merge only some agents, or merge with `markers` and resolve them in the files."
        )
    elif files:
        message = f"{'Changed' if applied else 'Would change'} {len(files)} file(s) in {', '.join(places)}."
    else:
        message = "There is nothing new to merge." + (" If you undid it, use `again`." if already else "")
    if left_out:
        message += f" Left out: {name_some(left_out, 5)}. To merge an agent that has ended, name it."
    blocked = conflicts and not applied
    return Merged(
        ok=not conflicts,
        applied=applied,
        fleet_id=fleet.id,
        merged=[] if blocked else _some(merged),
        already_merged=_some(already),
        left_out=_some(left_out),
        conflicts=page(conflicts, LISTED, REPLY_BYTES // 3)[0],
        files=[] if blocked else _some(files),
        diffstat=None if blocked else "; ".join(r.diffstat for r in results if r.diffstat) or None,
        message=message,
    )


def _some(names: list[str]) -> list[str]:
    return page(names, LISTED, REPLY_BYTES // 10)[0]
