"""What `meshfleet doctor` checks. It changes nothing, but for starting the daemon as any client would."""

import re
import shlex
import shutil
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryFile
from typing import Literal, NamedTuple

from meshfleet.cli.clients import CLIENTS, Client, is_same, run, this_server
from meshfleet.client.blocking import BlockingClient
from meshfleet.fleets.git import MINIMUM_VERSION
from meshfleet.model.errors import MeshError
from meshfleet.model.home import find_home
from meshfleet.model.settings import load_settings
from meshfleet.runtimes.config import users_environment

LOW_DISK_BYTES = 2**30

Environment = Mapping[str, str]


class Finding(NamedTuple):
    subject: str
    level: Literal["ok", "note", "warning", "error"]
    detail: str
    fix: str | None = None


def examine(env: Environment) -> list[Finding]:
    env = users_environment(env)
    checks = [_home(env), _settings(env), _daemon(env), _git(env)]
    checks += [*(_client(client, env) for client in CLIENTS.values()), _any_client(env), _old_ledgers(env)]
    with ThreadPoolExecutor(len(checks)) as pool:  # some CLIs take over a second to say their version
        return [finding for findings in pool.map(list[Finding], checks) for finding in findings]


def _home(env: Environment) -> Iterator[Finding]:
    path = Path(find_home(env).path)
    try:
        path.mkdir(0o700, parents=True, exist_ok=True)
        with TemporaryFile(dir=path):
            free = shutil.disk_usage(path).free
    except OSError as error:
        fix = "Make it a folder that you own, or set MESHFLEET_HOME to one."
        yield Finding("home", "error", f"{path} cannot be written: {error.strerror}", fix)
        return
    if free < LOW_DISK_BYTES:
        fix = "Free some space. `meshfleet prune` removes old fleets."
        yield Finding("home", "warning", f"{path} has only {free // 2**20} MiB free", fix)
    else:
        yield Finding("home", "ok", str(path))


def _settings(env: Environment) -> Iterator[Finding]:
    try:
        settings = load_settings(find_home(env), env)
    except MeshError as error:
        yield Finding("settings", "error", str(error), "Correct that value, or remove it.")
        return
    if settings.runtime in CLIENTS and not _is_installed(settings.runtime, env):
        detail = f"the default runtime, {settings.runtime}, is not on PATH"
        yield Finding("settings", "error", detail, "Install it, or change the `runtime` setting.")
    else:
        yield Finding("settings", "ok", f"up to {settings.slots} agents at once")


def _daemon(env: Environment) -> Iterator[Finding]:
    fix = f"Put that right, and run this again. The daemon's log is {find_home(env).log}."
    try:
        with BlockingClient(env) as mesh:
            health = mesh.call("get_health")
    except MeshError as error:
        yield Finding("daemon", "error", str(error), fix)
        return
    if health["status"] == "error":
        yield Finding("daemon", "error", health["problem"], fix)
    elif health["status"] == "degraded":
        fix = "Find it with `meshfleet ls`, and cancel it if it is stuck."
        yield Finding("daemon", "warning", "a fleet has been running for over a day", fix)
    else:
        yield Finding(
            "daemon", "ok", "{version}, pid {pid}, {running_fleets} running fleet(s)".format(**health)
        )


def _git(env: Environment) -> Iterator[Finding]:
    fix = "Install git {}.{} or later. Only worktrees need it.".format(*MINIMUM_VERSION)
    try:
        version = run(["git", "version"], env)
    except MeshError as error:
        yield Finding("git", "warning", str(error), fix)
        return
    recent = tuple(map(int, re.findall(r"\d+", version)[:2])) >= MINIMUM_VERSION
    yield Finding("git", "ok", version) if recent else Finding("git", "warning", f"{version} is too old", fix)


def _client(client: Client, env: Environment) -> Iterator[Finding]:
    name, from_npm = client.name, f"npm install -g {client.package}"
    if not _is_installed(name, env):
        yield Finding(name, "note", "not on PATH", f"To use it: {from_npm}")
        return
    fix = "Correct that file."
    try:
        found = client.registered(env)
        fix = f"Install it again, with its install scripts allowed: {from_npm}"
        version = run([name, "--version"], env).partition("\n")[0]
    except MeshError as error:
        yield Finding(name, "error", str(error), fix)
        return
    install = f"meshfleet install {name}"
    if found is None:
        yield Finding(name, "note", f"{version}; can be an agent, but cannot start fleets", install)
    elif is_same(found, this_server(env)):
        yield Finding(name, "ok", f"{version}; has Meshfleet's tools")
    elif not _is_installed(program := "".join(map(str, found.argv[:1])), env):
        detail = f"{version}; its `meshfleet` entry runs '{program}', which does not exist"
        yield Finding(name, "error", detail, f"{install} --force")
    else:
        detail = f"{version}; its `meshfleet` entry may lead to another installation or home"
        yield Finding(name, "warning", detail, f"Unless you mean it to: {install} --force")


def _any_client(env: Environment) -> Iterator[Finding]:
    if not any(_is_installed(name, env) for name in CLIENTS):
        yield Finding("agents", "warning", "only `command` agents can run", "Install one of the CLIs above.")


def _old_ledgers(env: Environment) -> Iterator[Finding]:
    folder = Path(env.get("HOME") or Path.home(), ".config", "opencode")
    named = [env.get(name) for name in ("MESHFLEET_DB_FILE", "MESHFLEET_DATA_FILE", "AGENT_MESH_DATA_FILE")]
    for path in (folder / "agent-mesh.db", folder / "agent-mesh.json", *map(Path, filter(None, named))):
        if path.is_file():
            fix = f"To bring it in (safe to repeat): meshfleet import {shlex.quote(str(path))}"
            yield Finding("old ledger", "note", f"{path} is from the original agent-mesh", fix)


def _is_installed(program: str, env: Environment) -> bool:
    return shutil.which(program, path=env.get("PATH")) is not None
