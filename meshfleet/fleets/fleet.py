"""Fleets as supervisors: one for each running fleet, under one for the whole mesh."""

import functools
import os

from meshfleet.actors.mailbox import Wakeups
from meshfleet.actors.slots import Slots
from meshfleet.actors.supervisor import supervise
from meshfleet.fleets import limits
from meshfleet.fleets.agent import AgentActor
from meshfleet.fleets.mesh import Mesh
from meshfleet.fleets.sponsor import discard_environment
from meshfleet.model.records import Fleet, now


def running_fleets(mesh: Mesh) -> list[str]:
    return mesh.store.column("SELECT id FROM fleets WHERE status = 'running'")


async def run_fleets(mesh: Mesh, mailbox: Wakeups) -> None:
    for folder in (mesh.home.environments, mesh.home.runs, mesh.home.worktrees):
        os.makedirs(folder, exist_ok=True)
    with mesh.ledger.listen("fleets", "trouble", mailbox=mailbox):
        async with supervise() as fleets:
            while True:
                running = running_fleets(mesh)
                # A crash, or a commit that failed, can leave an environment with no fleet.
                for fleet_id in set(os.listdir(mesh.home.environments)).difference(running):
                    discard_environment(mesh.home, fleet_id)
                for fleet_id in running:
                    fleets.start(fleet_id, functools.partial(run_fleet, mesh, fleet_id))
                if fleets:
                    mesh.launcher.ensure_running()  # it is also who restarts a crashed daemon
                await mailbox.receive()


async def run_fleet(mesh: Mesh, fleet_id: str, mailbox: Wakeups) -> None:
    with mesh.ledger.listen(("fleet", fleet_id), ("roster", fleet_id), mailbox=mailbox):
        # It may be resumed while its nursery closes.
        while (fleet := mesh.store.fleet(fleet_id)).status == "running":
            await _supervise_agents(mesh, fleet, mailbox)
    discard_environment(mesh.home, fleet_id)


async def _supervise_agents(mesh: Mesh, fleet: Fleet, mailbox: Wakeups) -> None:
    slots = Slots()
    active = "SELECT id, position FROM agents WHERE fleet_id = ? AND status IN ('pending', 'running')"
    with mesh.ledger.listen(("roster", fleet.id)) as newcomers:
        newcomers.offer(None)
        async with supervise(fleet.options.strategy or "one_for_one") as agents:
            while (fleet := mesh.store.fleet(fleet.id)).status == "running":
                for agent_id, position in mesh.store.rows(active, fleet.id) if newcomers.drain() else ():
                    agents.start(agent_id, AgentActor(mesh, fleet.id, agent_id, slots).run, position)
                if fleet.reason:
                    await mailbox.receive()
                elif now() < fleet.deadline:
                    await mailbox.wait(until=fleet.deadline)
                else:
                    await mesh.ledger.write(functools.partial(limits.charge, fleet_id=fleet.id))
