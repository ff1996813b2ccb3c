"""Throwaway git repositories, out of reach of the configuration of whoever runs the tests."""

import os
import subprocess
from pathlib import Path

from meshfleet.fleets import worktrees
from meshfleet.fleets.git import Git

LINES = "".join(f"line {n}\n" for n in range(100))


def edited(*numbers):
    return "".join(f"edit {n}\n" if n in numbers else f"line {n}\n" for n in range(100))


def write(folder, files):
    """Write text or bytes under `folder`. None deletes the file."""
    for name, content in files.items():
        path = Path(folder, name)
        if content is None:
            path.unlink()
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content if isinstance(content, bytes) else content.encode())


def contents(folder):
    """Every file's mode and bytes, and every link's target, outside `.git`."""
    return {
        str(path.relative_to(folder)): os.readlink(path)
        if path.is_symlink()
        else (path.stat().st_mode & 0o777, path.read_bytes())
        for path in Path(folder).rglob("*")
        if ".git" not in path.relative_to(folder).parts and (path.is_symlink() or path.is_file())
    }


class Repository:
    def __init__(self, folder, files=None):
        self.folder = Path(folder).resolve()
        self.root = self.folder / "my project"
        self.root.mkdir(parents=True)
        self.env = {"PATH": os.environ["PATH"], "HOME": str(self.folder), "GIT_CONFIG_NOSYSTEM": "1"}
        umask = os.umask(0o022)
        os.umask(umask)
        self.git = Git(str(self.root), self.env, umask)
        self("init", "--initial-branch=main", "--template=")
        if files != {}:
            self.commit(files or {"a.txt": LINES, "sub/b.txt": "b\n", ".gitignore": "*.log\n"})

    def __call__(self, *args, at=None, check=True):
        """Run git as the user or an agent would. The identity stays out of the configuration."""
        command = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com", *args]
        done = subprocess.run(command, cwd=at or self.root, env=self.env, capture_output=True)
        assert not check or done.returncode == 0, done.stderr
        return os.fsdecode(done.stdout).strip()

    def commit(self, files, at=None):
        write(at or self.root, files)
        self("add", "--all", at=at)
        self("commit", "--message=Change", at=at)

    def state(self):
        return contents(self.root), (self.root / ".git/index").read_bytes(), self("rev-parse", "HEAD")

    async def agent(self, name, base=None, parents=(), git=None):
        agent = Agent(git or self.git, self.folder / "worktrees" / name, base, parents)
        agent.base = base or await worktrees.snapshot(agent.git)
        await agent.prepare()
        return agent

    async def worked(self, name, files, base=None, parents=()):
        agent = await self.agent(name, base, parents)
        await agent.finish(files)
        return agent


class Agent:
    def __init__(self, git, path, base, parents=()):
        self.git, self.path, self.base = git, path, base
        self.branch = worktrees.branch_name("fleet", path.name, path.name)
        self.parents = [parent.branch for parent in parents]

    async def prepare(self):
        self.start = await worktrees.prepare(self.git, str(self.path), self.branch, self.base, self.parents)
        return self.start

    async def finish(self, files=None):
        write(self.path, files or {})
        return await worktrees.commit_work(self.git, str(self.path), self.branch, self.start, "Work")
