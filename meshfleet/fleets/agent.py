"""The agent actor. It keeps nothing that matters: it reads the ledger, and makes the world match.

So starting after a spawn, after its own crash and after the daemon's are all the same code.
Cancelling its task leaves the agent's process running; only the ledger can ask for a stop.
"""

import functools
import os

import trio

from meshfleet.actors.mailbox import Wakeups
from meshfleet.actors.restart import Restart, RestartPolicy
from meshfleet.actors.slots import Slots
from meshfleet.actors.supervisor import Failure, background
from meshfleet.fleets import attempts, worktrees
from meshfleet.fleets.attempts import Harvest
from meshfleet.fleets.git import GitError
from meshfleet.fleets.launching import git_for, prepare, seconds_allowed, timeout_ms
from meshfleet.fleets.mesh import Mesh
from meshfleet.fleets.outputs import run_of
from meshfleet.fleets.sponsor import Environment, load_environment
from meshfleet.fleets.watching import Watch
from meshfleet.model.errors import InvalidRequest
from meshfleet.model.outcome import Fault
from meshfleet.model.records import Agent, Fleet, now
from meshfleet.model.states import ACTIVE
from meshfleet.processes import trees

# Beats are logged one by one at first, and then one in this many, so that long runs do not flood the log.
LOGGED_BEATS = 12

NO_ENVIRONMENT = Fault(
    "lost", "The fleet's environment is gone, so nothing can start. resume_fleet gives it yours."
)


class AgentActor:
    def __init__(self, mesh: Mesh, fleet_id: str, agent_id: str, fleet_slots: Slots) -> None:
        self._mesh = mesh
        self._write = mesh.ledger.write
        self._fleet_id = fleet_id
        self._id = agent_id
        self._fleet_slots = fleet_slots

    def _load(self) -> tuple[Agent, Fleet]:
        return self._mesh.store.agent(self._id), self._mesh.store.fleet(self._fleet_id)

    async def run(self, mailbox: Wakeups) -> None:
        with self._mesh.ledger.listen(("agent", self._id), ("timeout", self._fleet_id), mailbox=mailbox):
            while True:
                agent, fleet = self._load()
                mesh_slots = self._mesh.slots[fleet.depth]
                if agent.status not in ACTIVE:
                    return
                if agent.status == "running":
                    with self._fleet_slots.occupy(), mesh_slots.occupy():
                        await self._see_through(mailbox, adopted=True)
                elif not attempts.is_ready(self._mesh.store, agent):
                    await mailbox.receive()
                elif agent.next_try_at and agent.next_try_at > now():
                    await mailbox.wait(until=agent.next_try_at)
                else:
                    slots = fleet.settings.slots
                    async with (
                        self._fleet_slots.acquire(fleet.options.max_parallel or slots, agent.position),
                        mesh_slots.acquire(slots, agent.position),
                    ):
                        if await self._launch():
                            await self._see_through(mailbox, adopted=False)

    async def _launch(self) -> bool:
        agent, fleet = self._load()
        if agent.status != "pending":
            return False
        prepared = None
        if environment := load_environment(self._mesh.home, self._fleet_id):
            try:
                prepared = await prepare(self._mesh, agent, fleet, environment, now())
            except GitError as error:
                fault = Fault("worktree", str(error))
            except InvalidRequest as error:
                fault = Fault("bad_config", str(error))
            except OSError as error:
                fault = Fault(
                    "storage", f"Its run could not be laid out: {error}. Fix that, then use resume_fleet."
                )
        else:
            fault = NO_ENVIRONMENT
        if prepared is None:
            await self._write(lambda tx: attempts.give_up(tx, self._id, fault))
            return False
        if not await self._write(lambda tx: attempts.begin(tx, agent, prepared.token_hash)):
            return False
        try:
            await self._mesh.launcher.launch(prepared.run, prepared.plan)
        except OSError as error:
            await self._conclude(Harvest(fault=_no_keeper(str(error))))
            return False
        return True

    async def _see_through(self, mailbox: Wakeups, *, adopted: bool) -> None:
        agent, fleet = self._load()
        run = run_of(self._mesh.home, agent)
        watch = Watch(agent, run, fleet.settings)

        def on_output() -> None:
            mailbox.offer(None)

        async with background() as nursery:
            nursery.start_soon(self._attend, watch, mailbox)
            await run.until_gone(on_output, patience=fleet.settings.heartbeat_ms / 1000)

        report = run.report("exit")
        if report is None:
            # After a power loss, a missing file proves nothing.
            if os.path.exists(run.path("started")) or agent.run_started_at < trees.booted_at():
                await trio.to_thread.run_sync(trees.sweep, run)
            elif adopted:
                return await self._write(lambda tx: attempts.take_back(tx, self._id))
            else:
                return await self._conclude(Harvest(fault=_no_keeper("see daemon.log")))
        elif not trees.KEEPERS_SEE_ALL:
            await trio.to_thread.run_sync(trees.sweep, run)
        harvest = await watch.harvest(report, timeout_ms(*self._load()))
        await self._commit_work(agent, harvest)
        return await self._conclude(harvest)

    async def _attend(self, watch: Watch, mailbox: Wakeups) -> None:
        """Keep the keeper in step with the ledger, and the ledger in step with the output."""
        ledger = self._mesh.ledger
        allowed = None
        with ledger.listen(("call", self._id)) as calls:
            while True:
                await watch.catch_up()
                ledger.announce(("output", self._id))
                agent, fleet = self._load()
                beat_is_due = now() >= watch.next_beat
                about_to_end = watch.reader.finished and not beat_is_due  # its result will bring the usage
                if (usage := watch.reader.usage) != agent.run_usage and not about_to_end:
                    await self._write(functools.partial(attempts.spend, agent_id=self._id, so_far=usage))
                if allowed != (allowed := seconds_allowed(agent, fleet, agent.run_started_at)):
                    watch.run.tell(f"timeout {allowed}")
                if beat_is_due:
                    await watch.beat(called=bool(calls.drain()))
                    self._log_beat(watch, fleet.settings.max_missed_heartbeats)
                if fault := agent.stop or watch.reason_to_stop():
                    watch.stop(fault)
                await mailbox.wait(until=watch.next_look())

    def _log_beat(self, watch: Watch, patience: int) -> None:
        if watch.missed == patience:
            event, fields = "heartbeat_max_missed", {"heartbeat_count": watch.beats, "max_missed": patience}
        elif watch.beats < LOGGED_BEATS or watch.beats % LOGGED_BEATS == 0:
            event, fields = "heartbeat", {"tick": watch.beats}
        else:
            return
        self._mesh.ledger.write_soon(lambda tx: tx.emit(event, self._fleet_id, agent_id=self._id, **fields))

    async def _commit_work(self, agent: Agent, harvest: Harvest) -> None:
        checkout = agent.checkout
        if checkout and checkout.start and agent.branch:
            environment = load_environment(self._mesh.home, self._fleet_id) or Environment(
                dict(os.environ), 0o022
            )
            message = f"{agent.label}: turn {agent.turn}, attempt {agent.attempt}"
            try:
                harvest.diffstat = await worktrees.commit_work(
                    git_for(checkout, environment), checkout.path, agent.branch, checkout.start, message
                )
            except GitError as error:
                harvest.fault = Fault(
                    "worktree", f"Its work is in {checkout.path}, but not committed: {error}"
                )

    async def _conclude(self, harvest: Harvest) -> None:
        async def record(restart: Restart | None) -> None:
            await self._write(lambda tx: attempts.conclude(tx, self._id, harvest, restart))

        if harvest.fault and harvest.fault.retry:
            agent, fleet = self._load()
            policy = RestartPolicy(attempts=agent.max_attempts, base=fleet.settings.retry_base_ms / 1000)
            raise Failure(policy, agent.attempt, record)
        await record(None)


def _no_keeper(detail: str) -> Fault:
    return Fault("spawn_failed", f"No keeper could be started for the agent ({detail}).", retry=True)
