"""Using the command line as a person or a script would."""

import contextlib
import json
import os
import pty
import subprocess
import termios

from meshfleet.perf.sandbox import MESHFLEET


def ok(mesh, *arguments, code=0, **options):
    """The standard output of a command that must end with `code`."""
    done = mesh.cli(*arguments, **options)
    assert done.returncode == code, done.stdout + done.stderr
    assert "Traceback (most recent call last):\n" not in done.stderr
    return done.stdout


def data(mesh, *arguments, **options):
    return json.loads(ok(mesh, *arguments, "--json", **options))


def error(mesh, *arguments, code, **options):
    done = mesh.cli(*arguments, **options)
    assert (done.returncode, done.stdout) == (code, ""), done.stderr
    return done.stderr


def fleet_file(mesh, *agents, file="fleet.json", **options):
    (mesh.project / file).write_text(json.dumps({"agents": agents, **options}))
    return file


@contextlib.contextmanager
def started(mesh, *arguments):
    """A command that is still running, with its output in pipes."""
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*MESHFLEET, *arguments], env=mesh.env, cwd=mesh.project, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def read_until(pipe, text):
    lines = [""]
    while text not in lines[-1]:
        lines.append(pipe.readline().decode())
        assert lines[-1], f"{text!r} never came: {lines}"
    return "".join(lines)


def on_terminal(mesh, *arguments, columns=80, **variables):
    """All that a command sends to a terminal."""
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, columns))
    env = {**mesh.env, "TERM": "xterm", **variables}
    shown = b""
    with subprocess.Popen([*MESHFLEET, *arguments], env=env, cwd=mesh.project, stdout=theirs, stderr=theirs):
        os.close(theirs)
        with contextlib.suppress(OSError):  # how Linux reports the end
            while piece := os.read(ours, 2**16):
                shown += piece
    os.close(ours)
    return shown.decode().replace("\r\n", "\n")
