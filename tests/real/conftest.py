import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest
from real_clis import CLIS, require, set_up_user, write
from scripted_model import ScriptedModel


@dataclass
class User:
    """Someone with a fresh HOME, the CLIs logged in to the scripted model, and a git repository."""

    home: Path
    project: Path
    env: dict

    def run(self, *argv, **options):
        options = {"env": self.env, "cwd": self.project, "input": "", "timeout": 90} | options
        return subprocess.run(argv, capture_output=True, text=True, check=False, **options)

    def git(self, *arguments):
        done = self.run("git", "-c", "user.name=Test", "-c", "user.email=test@example.com", *arguments)
        assert done.returncode == 0, done.stderr
        return done.stdout


@pytest.fixture
def model():
    with ScriptedModel() as server:
        yield server


@pytest.fixture
def user(tmp_path, model):
    user = User(tmp_path / "home", tmp_path / "project", set_up_user(tmp_path / "home", model.url))
    write(user.project / "README.md", "A project\n")
    user.git("init")
    user.git("add", ".")
    user.git("commit", "-m", "Start")
    return user


@pytest.fixture(params=CLIS)
def cli(request):
    require(request.param)
    return request.param
