"""Showing agents' work, bringing it into the user's checkout, and clearing it away.

A merge leaves changes in the working tree and makes no commit, so git has no record of it. These have:

    refs/meshfleet/merged/BRANCH    the last commit of the branch that was merged cleanly
    refs/meshfleet/marked/BRANCH    the last that was merged with conflict markers, and may be there in part
"""

import os
import posixpath
import tempfile
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

import trio

from meshfleet.fleets.git import Git, GitError, explained, printable
from meshfleet.fleets.worktrees import Worktree, claim, diffstat, private_ref


@dataclass
class Merge:
    applied: bool = False  # False when conflicts left the checkout as it was
    merged: list[str] = field(default_factory=list)
    already_merged: list[str] = field(default_factory=list)  # or with nothing to merge
    conflicts: dict[str, list[str]] = field(default_factory=dict)  # branch: files
    files: list[str] = field(default_factory=list)
    diffstat: str = ""


async def diff(git: Git, branch: str, start: str, offset: int, limit: int) -> tuple[bytes, int]:
    """A slice of the patch from `start` to the branch, and the size of the whole."""
    tip = await git.tip(branch)
    with explained(), tempfile.NamedTemporaryFile(prefix="meshfleet-") as file:
        await git.call("diff-tree", "--patch", "--find-renames", f"--output={file.name}", start, tip)
        return os.pread(file.fileno(), limit, offset), os.fstat(file.fileno()).st_size


async def merge(
    git: Git,
    bases: Collection[str],
    branches: Sequence[str],
    *,
    dry_run: bool = False,
    markers: bool = False,
    again: bool = False,
) -> Merge:
    """Apply branches that grew from `bases` to the files of the checkout. Its index and HEAD stay.

    Any conflict leaves the files as they were, unless `markers` asks for it to be written into them.
    Work that was merged before is passed over, unless `again` says that the user has since undone it.
    """
    lock = await git.locate("--git-dir") / "meshfleet-merge"
    async with git.holding(lock) as git, git.scratch_index() as scratch:
        tips = {branch: await git.tip(branch) for branch in branches}
        await scratch.stage_everything()
        await _stage_obstacles(scratch, bases, list(tips.values()))
        before = tree = await scratch.run("write-tree")
        known = [*bases, await git.resolve("HEAD"), *([] if again else await _merged_before(git, branches))]
        original = ours = await git.commit(before, known, "The checkout before a merge")

        result = Merge()
        for branch, tip in tips.items():
            if await git.contains(ours, tip):
                result.already_merged.append(branch)
                continue
            merged = await git.merge(ours, f"refs/heads/{branch}")  # by name, which the markers show
            if merged.conflicts:
                result.conflicts[branch] = merged.conflicts
                if not markers:
                    continue  # to name the conflicts of the others too
            else:
                result.merged.append(branch)
            tree = merged.tree
            ours = await git.commit(tree, [ours, tip], f"Merge {branch}")

        changed = await _changed(git, before, tree)
        result.files = [printable(path) for path in changed]
        result.diffstat = await diffstat(git, before, tree)
        if dry_run or (result.conflicts and not markers):
            return result

        await trio.to_thread.run_sync(_require_writable, git.root, changed)
        records = [(private_ref("merged", branch), tips[branch]) for branch in result.merged]
        records += [(private_ref("marked", branch), tips[branch]) for branch in result.conflicts]
        with trio.CancelScope(shield=True):  # half a merge is worse than a late one
            try:
                await scratch.call("read-tree", "-m", "-u", "--no-sparse-checkout", before, tree)
            except GitError as error:
                raise GitError(f"{error}\nCommit {original} holds the files as they were.") from error
            await _update_refs(git, [f"update {ref} {tip}" for ref, tip in records])
        result.applied = True
        return result


async def _changed(git: Git, old: str, new: str) -> list[str]:
    return await git.fields("diff-tree", "-r", "--name-only", old, new)


async def _update_refs(git: Git, commands: Sequence[str]) -> None:
    await git.call("update-ref", "--stdin", stdin="".join(f"{line}\n" for line in commands).encode())


async def _merged_before(git: Git, branches: Sequence[str]) -> list[str]:
    """What was merged from any branch of the same fleets: one agent's branch may hold another's work."""
    fleets = {posixpath.dirname(branch) for branch in branches}
    folders = [private_ref(kind, fleet) for fleet in fleets for kind in ("merged", "marked")]
    return (await git.run("for-each-ref", "--format=%(objectname)", *folders)).split() if folders else []


async def _stage_obstacles(scratch: Git, bases: Collection[str], tips: Sequence[str]) -> None:
    """Stage ignored files that lie where a branch writes. Git would overwrite them; now they conflict."""
    written = {path for base in bases for tip in tips for path in await _changed(scratch, base, tip)}
    unknown = written - set(await scratch.fields("ls-files"))

    def find() -> set[str]:
        found = set()
        for path in unknown:
            for place in (*reversed(PurePosixPath(path).parents[:-1]), PurePosixPath(path)):
                on_disk = Path(scratch.root, place)
                if os.path.lexists(on_disk / ".git") and not on_disk.is_symlink():
                    raise GitError(
                        f"A branch writes {printable(path)}, and {printable(str(place))} is a repository "
                        "of its own. Move that away, or leave the agent out of the merge."
                    )
                if on_disk.is_symlink() or on_disk.is_file() or (str(place) == path and on_disk.exists()):
                    found.add(str(place))
                    break
        return found

    if obstacles := await trio.to_thread.run_sync(find):
        await scratch.add((f":(literal){path}" for path in obstacles), "--force")


def _require_writable(root: str, paths: Sequence[str]) -> None:
    """Git stops at the first folder that it cannot write, with the files before it already changed."""
    for folder in {Path(root, path).parent for path in paths}:
        nearest = next(place for place in (folder, *folder.parents) if place.is_dir())
        if not os.access(nearest, os.W_OK | os.X_OK):
            raise GitError(f"Nothing was merged: {printable(str(nearest))} is not writable. Make it so.")


async def has_unmerged_work(git: Git, path: str, branch: str) -> bool:
    async with claim(git, path) as worktree:
        return await _unmerged(worktree, branch)


async def put_away(git: Git, path: str, branch: str, idle: Callable[[], bool]) -> None:
    """Free a merged worktree's disk space if its branch holds all of it, so `prepare` can bring it back."""
    async with claim(git, path) as worktree:
        if worktree.ready and not await _unmerged(worktree, branch):
            ignored = await worktree.git.fields("ls-files", "--others", "--directory")
            if not ignored and idle():  # asked under the lock, which a new turn's `prepare` needs
                await worktree.delete()
                await worktree.unregister()


async def remove(git: Git, path: str, branch: str, *, discard: bool = False) -> bool:
    """Delete a worktree and its branch. Without `discard`, return False instead if work would be lost."""
    async with claim(git, path) as worktree:
        if not discard and await _unmerged(worktree, branch):
            return False
        await worktree.delete()
        await worktree.unregister()
        if await git.run("for-each-ref", "--format=%(worktreepath)", f"refs/heads/{branch}"):
            raise GitError(f"The branch {branch} is checked out elsewhere. Switch away from it first.")
        refs = [
            f"refs/heads/{branch}",
            *(private_ref(kind, branch) for kind in ("start", "merged", "marked")),
        ]
        await _update_refs(worktree.repository, [f"delete {ref}" for ref in refs])
        worktree.link.unlink()
        return True


async def _unmerged(worktree: Worktree, branch: str) -> bool:
    git = worktree.repository
    commits = {await git.resolve(f"refs/heads/{branch}")}
    if worktree.ready:
        inside = worktree.git
        if await inside.run("status", "--porcelain", "--untracked-files=normal", "--ignore-submodules=none"):
            return True
        # Commits made in a submodule are stored with the worktree, and would go with it.
        entries = await inside.fields("ls-files", "--stage")
        submodules = [entry.partition("\t")[2] for entry in entries if entry.startswith("160000")]
        for submodule in (worktree.path / name for name in submodules):
            if submodule.is_dir() and any(submodule.iterdir()):
                return True
        commits.add(await inside.resolve("HEAD"))

    for commit in commits - {await git.resolve(private_ref("start", branch))}:
        if commit:
            places = ("refs/meshfleet/merged", "refs/heads")
            holders = await git.run("for-each-ref", "--format=%(refname)", "--contains", commit, *places)
            if all(ref.startswith("refs/heads/meshfleet/") for ref in holders.split()):
                return True
    return False
