"""Giving more work to agents that have ended: a follow-up, waking for mail, and resuming a fleet."""

from collections.abc import Callable

from meshfleet.fleets import limits
from meshfleet.fleets.moves import requeue
from meshfleet.fleets.prompts import mail_prompt
from meshfleet.fleets.sponsor import Sponsor
from meshfleet.ledger.store import Store, Transaction
from meshfleet.mail.inboxes import mark_delivered, unread
from meshfleet.model.errors import Refused
from meshfleet.model.paging import page
from meshfleet.model.records import Agent, Fleet, preview
from meshfleet.model.states import ACTIVE


def require_standing(store: Store, sponsor: Sponsor) -> None:
    """An agent that is being stopped starts nothing, or a cancel could miss what it started."""
    if sponsor.agent_id:
        agent = store.agent(sponsor.agent_id)
        if agent.status != "running" or agent.stop:
            raise Refused("You are being stopped, so you cannot start more work.")


def reopen(tx: Transaction, fleet: Fleet, sponsor: Sponsor, agents: list[Agent]) -> None:
    """Make the fleet ready to run these agents. Only a user renews its limits."""
    require_standing(tx, sponsor)
    ended = fleet.status != "running"
    if not ended and fleet.reason:
        raise Refused(f"Fleet {fleet.id} is being stopped ({fleet.reason}). Wait for it to end.")
    if ended:
        fleet.status, fleet.completed_at, fleet.reason = "running", None, None
        fleet.settings = sponsor.settings
        tx.emit("fleet_resumed", fleet.id)
        tx.topics.add("fleets")
    tx.put_fleet(fleet)
    if ended and sponsor.agent_id is None:
        for above in list(tx.lineage(fleet)):
            if above is fleet or above.status != "running":
                limits.grant(tx, above)
                tx.put_fleet(above)
    limits.admit(tx, fleet.id, sponsor, agents=len(agents), attempts=sum(a.max_attempts for a in agents))
    if ended:
        sponsor.environment.save(sponsor.home, fleet.id)


def resume(tx: Transaction, fleet: Fleet, sponsor: Sponsor) -> list[Agent]:
    unfinished = [agent for agent in tx.agents(fleet.id) if agent.status not in {*ACTIVE, "complete"}]
    if any(agent.runtime is None for agent in unfinished):
        raise Refused(_IMPORTED)
    if unfinished:
        reopen(tx, fleet, sponsor, unfinished)
    for agent in unfinished:
        requeue(tx, agent)
        tx.emit("agent_resumed", fleet.id, agent_id=agent.id)
    return unfinished


def follow_up(tx: Transaction, agent: Agent, prompt: str, sponsor: Sponsor) -> None:
    if agent.status in ACTIVE:
        raise Refused(f"{agent.label} is still {agent.status}. Use send_message, or wait_fleet first.")
    if agent.runtime is None:
        raise Refused(_IMPORTED)
    if agent.run == 0:
        raise Refused(f"{agent.label} never ran, so there is nothing to follow. Use resume_fleet.")
    reopen(tx, tx.fleet(agent.fleet_id), sponsor, [agent])
    _add_turn(tx, agent, prompt, "follow_up")


def wake_for_mail(tx: Transaction, agent_id: str, sponsor: Callable[[], Sponsor] | None = None) -> None:
    """Give a finished agent a turn for the mail that it has not seen, if its fleet asked for that.

    This runs both when mail is sent and when an agent finishes. It marks the mail delivered in the
    transaction that starts the turn, so whichever comes second finds it, and only once.
    """
    if tx.value("SELECT status FROM agents WHERE id = ?", agent_id) not in ("complete", "failed"):
        return
    agent = tx.agent(agent_id)
    fleet = tx.fleet(agent.fleet_id)
    if not fleet.options.wake_on_mail or fleet.reason or agent.run == 0:
        return
    if agent.turn >= (fleet.options.max_turns or fleet.settings.max_turns):
        return
    news, _ = page(unread(tx, agent_id), limit=100)
    if not news:
        return
    if sponsor and fleet.status != "running":
        try:
            with tx.savepoint():
                reopen(tx, fleet, sponsor(), [agent])
        except Refused:  # a limit forbids the turn, but not the mail
            return
    mark_delivered(tx, agent_id, news)
    _add_turn(tx, agent, mail_prompt(news), "mail")


def _add_turn(tx: Transaction, agent: Agent, prompt: str, via: str) -> None:
    agent.turn, agent.runs_before_turn = agent.turn + 1, agent.run
    agent.prompt, agent.output, agent.output_bytes, agent.refused_tools = preview(prompt), None, 0, []
    tx.execute("INSERT INTO turns (agent_id, turn, prompt) VALUES (?, ?, ?)", agent.id, agent.turn, prompt)
    requeue(tx, agent)
    tx.emit("agent_turn_added", agent.fleet_id, agent_id=agent.id, turn=agent.turn, via=via)


_IMPORTED = "This fleet was imported without a directory or a runtime, so it cannot run. Spawn it again."
