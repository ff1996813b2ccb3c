"""A branch and a worktree for each agent.

All state is on disk, and each step can be repeated, so a call may be cancelled or killed anywhere:

    refs/meshfleet/base/COMMIT     keeps a snapshot from `git gc`
    refs/meshfleet/start/BRANCH    the commit that an agent started from; written once, with its branch
    PATH.link                      the worktree's lock. Once the checkout is whole it names the worktree's
                                   git directory, and from then on the files are the agent's work.
"""

import hashlib
import os
import re
import shutil
import unicodedata
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import trio

from meshfleet.fleets.git import Git, GitError, explained, name_some, require_version

# What each unfinished operation leaves in the git directory, and the command that forgets it.
_UNFINISHED = {
    "MERGE_HEAD": "merge",
    "rebase-merge": "rebase",
    "rebase-apply/rebasing": "rebase",
    "rebase-apply/applying": "am",
    "CHERRY_PICK_HEAD": "cherry-pick",
    "REVERT_HEAD": "revert",
    "sequencer": "cherry-pick",
}


def branch_name(fleet_id: str, agent_id: str, label: str) -> str:
    """`meshfleet/FLEET/LABEL-DIGEST`, in lower-case ASCII, which every file system keeps apart."""
    digest = hashlib.sha256(repr((fleet_id, agent_id)).encode()).hexdigest()[:10]
    return f"meshfleet/{_slug(fleet_id, 8) or 'fleet'}/{_slug(label, 32) or 'agent'}-{digest}"


def _slug(text: str, length: int) -> str:
    letters = "".join(c for c in unicodedata.normalize("NFKD", text) if not unicodedata.combining(c))
    return "-".join(re.findall(r"[a-z0-9]+", letters.lower()))[:length].rstrip("-")


def private_ref(kind: str, name: str) -> str:
    return f"refs/meshfleet/{kind}/{name.removeprefix('meshfleet/')}"


async def snapshot(git: Git, earlier: str | None = None) -> str:
    """Commit the checkout as it stands, touching neither its files nor its index. HEAD, if it is clean.

    It descends from the fleet's `earlier` snapshot, so that work begun from the two can be merged.
    """
    await require_version(git)
    commit = await git.resolve("HEAD")
    async with git.scratch_index() as scratch:
        await scratch.stage_everything()
        tree = await scratch.run("write-tree")
    if commit is None or earlier or tree != await git.resolve(f"{commit}^{{tree}}"):
        commit = await git.commit(tree, [commit, earlier], "The checkout as the fleet found it")
    await git.call("update-ref", private_ref("base", commit), commit)
    return commit


async def release(git: Git, base: str) -> None:
    """Let `git gc` have a snapshot that no fleet will start from again."""
    await git.call("update-ref", "-d", private_ref("base", base))


async def prepare(git: Git, path: str, branch: str, base: str, parents: Sequence[str]) -> str:
    """See that `path` is a worktree on `branch`, and return the commit that the branch started from.

    That is `base` with the branches `parents` merged, as they were at the first call that succeeded.
    Later calls keep whatever the agent did, and restore a deleted worktree from its branch.
    """
    async with claim(git, path) as worktree:
        git = worktree.repository
        start = await git.resolve(private_ref("start", branch)) or await _combine(git, base, parents)
        await git.call("update-ref", private_ref("start", branch), start)
        if not await git.resolve(f"refs/heads/{branch}"):
            await git.call("update-ref", f"refs/heads/{branch}", start)
        if worktree.ready:
            worktree.mend()
        else:
            await worktree.create(branch)
        return start


async def _combine(git: Git, base: str, branches: Sequence[str]) -> str:
    start = base
    for count, branch in enumerate(branches):
        tip = await git.tip(branch)
        if await git.contains(tip, start):
            start = tip
        elif not await git.contains(start, tip):
            merged = await git.merge(start, tip)
            if merged.conflicts:
                raise GitError(
                    f"The work of its dependencies conflicts in {name_some(merged.conflicts)}: {branch} "
                    f"against {name_some(branches[:count]) or 'the start of the fleet'}. "
                    "Reconcile them with a follow-up or a commit on one of the branches, then resume."
                )
            start = await git.commit(merged.tree, [start, tip], f"Merge {branch}")
    return start


async def commit_work(git: Git, path: str, branch: str, start: str, message: str) -> str:
    """Put on `branch` whatever the agent left at `path`, and return a diffstat since `start`, or "".

    The agent must have ended. Afterwards the worktree is clean and on `branch`, which descends from `start`.
    """
    async with claim(git, path) as worktree:
        if worktree.ready:
            await _commit_files(worktree, branch, start, message)
    return await diffstat(git, start, await git.tip(branch))


async def diffstat(git: Git, old: str, new: str) -> str:
    return (await git.run("diff-tree", "-r", "--find-renames", "--shortstat", old, new)).strip()


async def _commit_files(worktree: "Worktree", branch: str, start: str, message: str) -> None:
    git, folder = worktree.git, worktree.mend()
    ref = f"refs/heads/{branch}"
    branch_lock = await git.locate("--git-path", f"refs/heads/{branch}.lock")
    for stale in (folder / "index.lock", folder / "HEAD.lock", branch_lock):
        if os.path.lexists(stale):
            stale.unlink()

    await _stage_work(git)
    tree = await git.run("write-tree")
    work = await git.resolve("HEAD")
    merging = await git.resolve("MERGE_HEAD")
    if work is None or merging or tree != await git.resolve(f"{work}^{{tree}}"):
        work = await git.commit(tree, [work, merging], message)

    # An agent that moved to another commit did not mean to undo what lies between.
    for left_behind in (await git.resolve(ref), start):
        if left_behind and not await git.contains(work, left_behind):
            merged = await git.merge(work, left_behind)
            if not merged.conflicts:  # else its files stand, and the other side stays in the history
                await git.call("read-tree", "-m", "-u", tree, merged.tree)
                tree = merged.tree
            work = await git.commit(tree, [left_behind, work], message)

    await git.call("update-ref", ref, work)
    await git.call("symbolic-ref", "HEAD", ref)
    for trace, command in _UNFINISHED.items():
        if (folder / trace).exists():
            await git.call(command, "--quit")


async def _stage_work(git: Git) -> None:
    """Stage every file, those in repositories that the agent made included: they go with the worktree."""
    opened: set[str] = set()
    while inner := set(await git.inner_repositories()) - opened:
        # Git treats a folder as an ordinary one once the index has a path in it. `add` drops this path again.
        empty = await git.run("hash-object", "-w", "--stdin")
        entries = "".join(f"100644 {empty}\t{folder}.meshfleet-placeholder\0" for folder in inner)
        await git.call("update-index", "-z", "--index-info", stdin=os.fsencode(entries))
        opened |= inner
    await git.add([], "--all")


@dataclass(frozen=True)
class Worktree:
    """A worktree, made or not, whose lock is held."""

    repository: Git
    path: Path
    link: Path

    @property
    def ready(self) -> bool:
        return self.link.stat().st_size > 0 and self.path.is_dir()

    @property
    def git(self) -> Git:
        """Git bound to this worktree, whatever the agent has done to its `.git`."""
        inside = replace(self.repository, root=str(self.path))
        return inside.using(GIT_DIR=str(self._git_directory()), GIT_WORK_TREE=str(self.path))

    def _git_directory(self) -> Path:
        folder = Path(os.fsdecode(self.link.read_bytes()))
        if not folder.is_dir():
            raise GitError(
                f"The repository no longer knows the worktree {self.path}. Its files are intact: "
                "copy out what you need and delete the folder, and it is made again from its branch."
            )
        return folder

    def mend(self) -> Path:
        """Restore a deleted `.git`, without which git would look in the folders above. Returns its target."""
        folder = self._git_directory()
        if not os.path.lexists(self.path / ".git"):
            (self.path / ".git").write_bytes(b"gitdir: " + os.fsencode(folder) + b"\n")
        return folder

    async def create(self, branch: str) -> None:
        await self.delete()
        async with self._registry() as git:
            # Forced twice, to take over from an attempt that was killed half way.
            await git.call("worktree", "add", "-f", "-f", "--no-checkout", "--", str(self.path), branch)
        inside = replace(self.repository, root=str(self.path))
        await inside.call("read-tree", "--reset", "-u", "HEAD")
        self.link.write_bytes(os.fsencode(await inside.locate("--git-dir")))

    async def delete(self) -> None:
        self.link.write_bytes(b"")
        if self.path.exists():
            await trio.to_thread.run_sync(_delete_folder, self.path)

    async def unregister(self) -> None:
        """Make git forget this deleted worktree alone: `worktree prune` would forget the user's too."""
        async with self._registry() as git:
            if f"worktree {self.path}" in (await git.run("worktree", "list", "--porcelain", "-z")).split(
                "\0"
            ):
                await git.call("worktree", "remove", "-f", "-f", "--", str(self.path))

    @asynccontextmanager
    async def _registry(self) -> AsyncIterator[Git]:
        # `git worktree` dies on reading an entry that another is still writing.
        common = await self.repository.locate("--git-common-dir")
        async with self.repository.holding(common / "meshfleet-worktrees") as git:
            yield git


def _delete_folder(path: Path) -> None:
    # Build tools leave read-only folders, Go's module cache for one.
    for parent, folders, _ in os.walk(path):
        for folder in (Path(parent, name) for name in folders):
            if not folder.is_symlink():
                folder.chmod(0o700)
    shutil.rmtree(path)


@asynccontextmanager
async def claim(git: Git, path: str) -> AsyncIterator[Worktree]:
    folder = Path(path).parent.resolve() / Path(path).name
    link = folder.with_name(f"{folder.name}.link")
    with explained():
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not link.exists() and folder.exists() and any(folder.iterdir()):
            raise GitError(f"{folder} holds files that Meshfleet did not put there. Move them away.")
    async with git.holding(link) as holder:
        yield Worktree(holder, folder, link)
