import pytest
from harness import TestMesh
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def mesh(tmp_path):
    """A sandbox whose daemon starts with the first call. A fault that the daemon logged fails the test."""
    sandbox = TestMesh(tmp_path)
    sandbox.expect_tracebacks = False
    yield sandbox
    sandbox.close()
    log = sandbox.home / "daemon.log"
    if log.exists() and not sandbox.expect_tracebacks:
        assert "Traceback" not in log.read_text(), log.read_text()
