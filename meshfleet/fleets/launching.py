"""Preparing a run: its worktree, its prompt, its token and its command."""

import collections
import contextlib
import hashlib
import os
import secrets
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import trio

from meshfleet.fleets import worktrees
from meshfleet.fleets.git import Git, without_repository
from meshfleet.fleets.mesh import Mesh
from meshfleet.fleets.prompts import compose
from meshfleet.fleets.sponsor import Environment
from meshfleet.model.home import RUN_VARIABLE
from meshfleet.model.persona import Persona
from meshfleet.model.records import Agent, Checkout, Fleet
from meshfleet.processes.keeper import Plan
from meshfleet.processes.runs import Run
from meshfleet.processes.startup import python_module
from meshfleet.runtimes import RUNTIMES
from meshfleet.runtimes.base import Launch, Runtime

WARM_UP_SECONDS = 60


@dataclass(frozen=True)
class Prepared:
    run: Run
    plan: Plan
    token_hash: str


def hash_token(token: str) -> str:
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


def timeout_ms(agent: Agent | None, fleet: Fleet) -> int:
    return (agent and agent.timeout_ms) or fleet.timeout_ms or fleet.settings.agent_timeout_ms


def seconds_allowed(agent: Agent, fleet: Fleet, started_at: int) -> float:
    """The keeper holds the fleet's deadline too, because the daemon may be away when it comes."""
    return min(timeout_ms(agent, fleet), fleet.deadline - started_at) / 1000


def working_directory(agent: Agent) -> str:
    if agent.checkout is None:
        return agent.cwd
    return os.path.normpath(f"{agent.checkout.path}/{os.path.relpath(agent.cwd, agent.checkout.root)}")


def git_for(checkout: Checkout, environment: Environment) -> Git:
    return Git(checkout.root, environment.variables, environment.umask)


async def prepare(mesh: Mesh, agent: Agent, fleet: Fleet, environment: Environment, at: int) -> Prepared:
    """Lay out the agent's next run. Nothing starts, and it may be done again."""
    assert agent.runtime
    runtime = RUNTIMES[agent.runtime]
    run = Run(mesh.home.run_folder(agent.id, agent.run + 1))
    cwd = working_directory(agent)
    identity = {
        "MESHFLEET_HOME": mesh.home.path,
        "MESHFLEET_AGENT_ID": agent.id,
        "MESHFLEET_FLEET_ID": agent.fleet_id,
        RUN_VARIABLE: run.folder,
    }
    env = {
        **environment.variables,
        **identity,
        "MESHFLEET_AGENT_NAME": agent.label,
        "MESHFLEET_TURN": str(agent.turn),
        "MESHFLEET_ATTEMPT": str(agent.attempt + 1),
        "AGENT_MESH_CHILD": "1",
        "PWD": cwd,
        # Last, so that a shell agent finds `meshfleet` and nothing of the user's is shadowed.
        "PATH": f"{environment.variables.get('PATH', os.defpath)}:{os.path.dirname(sys.executable)}",
    }
    if agent.checkout and agent.branch:
        env = without_repository(env)
        parents = [
            other.branch
            for other in map(mesh.store.agent, agent.depends_on)
            if other.branch and other.checkout and other.checkout.root == agent.checkout.root
        ]
        git = git_for(agent.checkout, environment)
        agent.checkout.start = await worktrees.prepare(
            git, agent.checkout.path, agent.branch, agent.checkout.base, parents
        )
        os.makedirs(cwd, exist_ok=True)  # git keeps no empty or ignored folder
    if runtime.warm_up:
        await mesh.part(WarmUps).once(runtime, environment)

    prompt = await compose(mesh.home, mesh.store, agent, for_model=runtime.speaks_events)
    persona = mesh.store.record(Persona, "SELECT data FROM personas WHERE agent_id = ?", agent.id)
    consulted = [*runtime.consults(cwd, env), *([Path(persona.path)] if persona and persona.path else [])]
    launch = Launch(
        prompt="\n\n".join(prompt.parts),
        title=agent.label,
        cwd=cwd,
        env=env,
        folder=Path(mesh.home.agent_folder(agent.id)),
        server=[*python_module("meshfleet"), "mcp"],
        server_env=identity,
        model=agent.model,
        persona=persona,
        access=agent.access,
        session_id=agent.session_id,
        command=agent.command,
        readable=prompt.readable,
        found={path: path.read_bytes() for path in consulted if path.is_file()},
    )
    command = runtime.command(launch)
    for path, text in command.files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    token = f"{agent.id}.{secrets.token_urlsafe()}"
    run.create(prompt=command.stdin.encode(), token=token.encode())
    plan = Plan(
        folder=run.folder,
        argv=list(command.argv),
        env=dict(command.env),
        cwd=cwd,
        umask=environment.umask,
        timeout=seconds_allowed(agent, fleet, at),
        grace=fleet.settings.stop_grace_ms / 1000,
        max_output_bytes=fleet.settings.max_output_bytes,
    )
    return Prepared(run, plan, hash_token(token))


class WarmUps:
    """Some CLIs set up their state on first use, and fail when several do that at once."""

    def __init__(self, _: Mesh) -> None:
        self._turns: dict[object, trio.Lock] = collections.defaultdict(trio.Lock)
        self._done: set[object] = set()

    async def once(self, runtime: Runtime, environment: Environment) -> None:
        env = environment.variables
        user = (runtime.program, *map(env.get, ("PATH", "HOME", "XDG_DATA_HOME")))
        if user in self._done:
            return
        async with self._turns[user]:
            if user not in self._done:
                # If this fails, the run itself will, and will say why.
                with contextlib.suppress(OSError), trio.move_on_after(WARM_UP_SECONDS):
                    await trio.run_process(
                        runtime.warm_up,
                        env=env,
                        umask=environment.umask,
                        check=False,
                        stdout=subprocess.DEVNULL,
                        stderr=subprocess.DEVNULL,
                    )
                self._done.add(user)
