import subprocess

import pytest
from real_clis import CLIS, require, set_up_user, write
from scripted_model import ScriptedModel


@pytest.fixture
def model():
    with ScriptedModel() as server:
        yield server


@pytest.fixture
def mesh(mesh, model):
    """The sandbox, with a fresh HOME whose CLIs use the scripted model, and a repository as its project."""
    mesh.reconnect(**set_up_user(mesh.root, model.url))
    write(mesh.project / "README.md", "A project\n")
    author = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for arguments in (["init"], ["add", "."], [*author, "commit", "-m", "Start"]):
        subprocess.run(["git", *arguments], cwd=mesh.project, env=mesh.env, capture_output=True, check=True)
    return mesh


@pytest.fixture(params=CLIS)
def cli(request):
    require(request.param)
    return request.param
