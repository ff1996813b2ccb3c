"""Running git on a user's behalf: with their configuration and umask, but no hook, prompt or signature."""

import fcntl
import os
import re
import shutil
import tempfile
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from subprocess import CompletedProcess

import trio

from meshfleet.model.errors import MeshError

MINIMUM_VERSION = (2, 38)  # the first with `merge-tree --write-tree`, which merges without a checkout

_SETTINGS = (
    "core.hooksPath=/dev/null",
    "core.fsmonitor=false",
    "core.splitIndex=false",
    "core.safecrlf=false",
    "core.filesRefLockTimeout=10000",
    "core.packedRefsTimeout=10000",
    "gc.auto=0",
    "maintenance.auto=false",
    "submodule.recurse=false",
)
_VARIABLES = {
    "GIT_AUTHOR_NAME": "Meshfleet",
    "GIT_AUTHOR_EMAIL": "meshfleet@localhost",
    "GIT_COMMITTER_NAME": "Meshfleet",
    "GIT_COMMITTER_EMAIL": "meshfleet@localhost",
    "GIT_OPTIONAL_LOCKS": "0",
    "GIT_TERMINAL_PROMPT": "0",
    "LC_ALL": "C",
}
# A client that runs inside a git hook or alias has these, and they would aim git at its checkout.
_LOCAL_VARIABLE = re.compile(
    r"GIT_(DIR|COMMON_DIR|(IMPLICIT_)?WORK_TREE|INDEX_FILE|PREFIX|NAMESPACE|CONFIG|QUARANTINE_PATH"
    r"|OBJECT_DIRECTORY|ALTERNATE_OBJECT_DIRECTORIES|(GRAFT|SHALLOW)_FILE|DIFF_OPTS|\w+_PATHSPECS)"
)
_NO_CHECKOUT = re.compile(r"not a git repository \(or any|must be run in a work tree")


class GitError(MeshError):
    """Git could not do what was asked. No work was lost."""

    code = "git"


@dataclass(frozen=True)
class Merged:
    tree: str  # with markers in the files that conflict
    conflicts: list[str]


@dataclass(frozen=True)
class Git:
    """A checkout, with the environment and umask of the client for whom git runs there."""

    root: str
    env: Mapping[str, str]
    umask: int
    _variables: tuple[tuple[str, str], ...] = ()
    _locks: tuple[int, ...] = ()

    def using(self, **variables: str) -> "Git":
        return replace(self, _variables=(*self._variables, *variables.items()))

    async def call(self, *args: str, stdin: bytes = b"", ok: Iterable[int] = (0,)) -> CompletedProcess[bytes]:
        """Run git. Cancellation sends it TERM, on which it removes its own lock files."""
        try:
            done = await trio.run_process(
                ["git", *(word for setting in _SETTINGS for word in ("-c", setting)), *args],
                cwd=self.root,
                env={**without_repository(self.env), **_VARIABLES, **dict(self._variables)},
                umask=self.umask,
                pass_fds=self._locks,
                stdin=stdin,
                capture_stdout=True,
                capture_stderr=True,
                check=False,
            )
        except OSError as error:
            raise GitError(
                f"Cannot run git in {self.root}: {error}. Check that the folder exists and git is on PATH."
            ) from error
        if done.returncode not in ok:
            said = done.stderr.decode(errors="replace").strip()[-2000:] or f"exit status {done.returncode}"
            raise GitError(f"git {args[0]} failed in {self.root}. Put this right and try again: {said}")
        return done

    async def run(self, *args: str, stdin: bytes = b"", ok: Iterable[int] = (0,)) -> str:
        return os.fsdecode((await self.call(*args, stdin=stdin, ok=ok)).stdout).removesuffix("\n")

    async def fields(self, command: str, *args: str) -> list[str]:
        """Run a command that lists paths, which come back exactly as they are on disk."""
        return (await self.run(command, "-z", *args)).split("\0")[:-1]

    async def resolve(self, name: str) -> str | None:
        return await self.run("rev-parse", "--verify", "--quiet", "--end-of-options", name, ok=(0, 1)) or None

    async def tip(self, branch: str) -> str:
        if commit := await self.resolve(f"refs/heads/{branch}"):
            return commit
        raise GitError(f"The branch {branch} is no longer in {self.root}. Restore it, or start a new fleet.")

    async def contains(self, commit: str, ancestor: str) -> bool:
        if commit == ancestor:
            return True
        return (await self.call("merge-base", "--is-ancestor", ancestor, commit, ok=(0, 1))).returncode == 0

    async def locate(self, *what: str) -> Path:
        return Path(await self.run("rev-parse", "--path-format=absolute", *what))

    async def commit(self, tree: str, parents: Iterable[str | None], message: str) -> str:
        """Write a commit that no ref points to yet."""
        flags = [word for parent in dict.fromkeys(parents) if parent for word in ("-p", parent)]
        text = message.replace("\0", "").encode(errors="replace") + b"\n"
        return await self.run("commit-tree", "--no-gpg-sign", *flags, tree, stdin=text)

    async def merge(self, ours: str, theirs: str) -> Merged:
        """Merge two commits in the object store alone."""
        options = ("--write-tree", "--name-only", "--allow-unrelated-histories", "-z")
        done = await self.call("merge-tree", *options, ours, theirs, ok=(0, 1))
        listing, _, messages = os.fsdecode(done.stdout).partition("\0\0")
        tree, *files = listing.rstrip("\0").split("\0")
        if not tree:
            raise GitError(f"Cannot merge {theirs} in {self.root}: {done.stderr.decode(errors='replace')}")
        if done.returncode and not files:  # a conflict between renamed folders has only a message
            files = [field.strip() for field in messages.split("\0") if field.endswith("\n")]
        return Merged(tree, [printable(file) for file in files])

    @asynccontextmanager
    async def holding(self, lock: Path) -> AsyncIterator["Git"]:
        """Hold a file lock. Git inherits it, so a command that outlives a killed daemon still has it."""
        with explained():
            descriptor = os.open(lock, os.O_RDWR | os.O_CREAT, 0o600)
            try:
                while not _try_lock(descriptor):
                    await trio.sleep(0.01)
                try:
                    yield replace(self, _locks=(*self._locks, descriptor))
                finally:
                    fcntl.flock(descriptor, fcntl.LOCK_UN)  # a filter's background process may have a copy
            finally:
                os.close(descriptor)

    @asynccontextmanager
    async def scratch_index(self) -> AsyncIterator["Git"]:
        """Work on a copy of the index, whose cached file times spare git from reading every file."""
        index = await self.locate("--git-path", "index")
        with explained(), tempfile.TemporaryDirectory(prefix="meshfleet-") as folder:
            copy = os.path.join(folder, "index")
            with suppress(FileNotFoundError):
                # The index's own time is how git notices a file that changed in the same instant.
                await trio.to_thread.run_sync(shutil.copy2, index, copy)
            yield self.using(GIT_INDEX_FILE=copy)

    async def inner_repositories(self) -> list[str]:
        """Untracked repositories inside the checkout, each with a final slash."""
        untracked = await self.fields("ls-files", "--others", "--exclude-standard")
        return [path for path in untracked if path.endswith("/")]

    async def add(self, pathspecs: Iterable[str], *options: str) -> None:
        listed = ("--pathspec-from-file=-", "--pathspec-file-nul")
        await self.call("add", "--sparse", *options, *listed, stdin=os.fsencode("\0".join(pathspecs)))

    async def stage_everything(self) -> None:
        """Make the index match the files, leaving out ignored ones and untracked repositories."""
        inner = [f":(exclude,literal){path}" for path in await self.inner_repositories()]
        await self.add(inner, "--all")


@contextmanager
def explained() -> Iterator[None]:
    """Turn a file system's refusal into an error that reaches the caller."""
    try:
        yield
    except OSError as error:
        raise GitError(f"{error}. Check the permissions and the free space there.") from error


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def printable(path: str) -> str:
    """A file name as valid Unicode, which on disk it need not be."""
    return os.fsencode(path).decode(errors="backslashreplace")


def name_some(paths: Sequence[str], most: int = 20) -> str:
    return ", ".join(paths[:most]) + (f" and {len(paths) - most} more" if len(paths) > most else "")


def without_repository(env: Mapping[str, str]) -> dict[str, str]:
    """The environment less what ties git to one checkout. An agent in a worktree needs this too."""
    return {name: value for name, value in env.items() if not _LOCAL_VARIABLE.fullmatch(name)}


async def find_root(cwd: str, env: Mapping[str, str]) -> str | None:
    """The top of the checkout that holds `cwd`: None outside one, or with no git installed.

    A repository that git refuses to open is an error, or agents would edit it unisolated.
    """
    try:
        return await Git(cwd, env, 0o077).run("rev-parse", "--show-toplevel") or None
    except GitError as error:
        if isinstance(error.__cause__, FileNotFoundError) or _NO_CHECKOUT.search(str(error)):
            return None
        raise


async def require_version(git: Git) -> None:
    found = await git.run("version")
    if tuple(map(int, re.findall(r"\d+", found)[:2])) < MINIMUM_VERSION:
        wanted = ".".join(map(str, MINIMUM_VERSION))
        raise GitError(
            f"Worktrees need git {wanted} or later, not {found}. Upgrade it, or set isolation to 'none'."
        )
