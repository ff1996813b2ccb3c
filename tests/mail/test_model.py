"""Mail and councils against a simple model, through the real operations and the real store."""

import contextlib
import sqlite3

import pytest
import trio
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import Bundle, RuleBasedStateMachine, invariant, rule

from meshfleet.actors.supervisor import background
from meshfleet.fleets.mesh import Mesh
from meshfleet.fleets.sponsor import Environment
from meshfleet.ledger import store
from meshfleet.ledger.schema import open_database
from meshfleet.ledger.writer import Ledger
from meshfleet.model.errors import MeshError
from meshfleet.model.home import Home
from meshfleet.model.records import Agent, Fleet
from meshfleet.tools.caller import Caller
from meshfleet.tools.registry import operations

NAMES = ["a", "b", "c", "d"]
agents = st.sampled_from(NAMES)


class Council:
    def __init__(self, weights, quorum, signers, policy, deadline):
        self.weights, self.quorum, self.signers, self.policy, self.deadline = (
            weights,
            quorum,
            signers,
            policy,
            deadline,
        )
        self.votes, self.status = {}, "open"

    def settle(self, now):
        yes, no = (
            sum(self.weights[v] for v in self.votes if self.votes[v] is side) for side in (True, False)
        )
        possible = sum(self.weights.values()) - no
        late = now >= self.deadline
        if self.status != "open":
            return
        if possible < self.quorum or any(self.votes.get(signer) is False for signer in self.signers):
            self.status = "rejected"
        elif (possible if late and self.policy == "approve" else yes) >= self.quorum and all(
            self.votes.get(signer) for signer in self.signers
        ):
            self.status = "ratified"
        elif late:
            self.status = "expired"


class Post(RuleBasedStateMachine):
    messages = Bundle("messages")
    proposals = Bundle("proposals")

    def __init__(self):
        super().__init__()
        self.cleanup = contextlib.ExitStack()
        self.now = 1000
        self.cleanup.enter_context(pytest.MonkeyPatch.context()).setattr(store, "now", lambda: self.now)
        self.database: sqlite3.Connection = self.cleanup.enter_context(
            contextlib.closing(open_database(":memory:"))
        )
        tx = store.Transaction(self.database)
        tx.put_fleet(Fleet(id="f", status="complete", created_at=0))
        for position, name in enumerate(NAMES):
            tx.put_agent(
                Agent(id=name, fleet_id="f", role=name, status="complete", prompt="", position=position)
            )
        self.states = {}  # message, then recipient, then where it stands
        self.sent_at = {}
        self.keys = {}
        self.councils = {}

    def teardown(self):
        self.cleanup.close()

    def call(self, name, **arguments):
        """Each call has a new writer and no memory of the last, as after a restart."""

        async def run():
            mesh = Mesh(Home("/nowhere"), Ledger(self.database), None)
            async with background() as nursery:
                nursery.start_soon(mesh.ledger.run)
                caller = Caller(mesh=mesh, cwd="/", environment=Environment({}, 0), stream_port=None)
                reply = await operations()[name](caller, arguments)
                await mesh.ledger.write(lambda tx: None)
                return reply

        return trio.run(run)

    def note(self, message_id, sender, to):
        recipients = [name for name in NAMES if name != sender] if to == "*" else [to]
        self.states[message_id] = dict.fromkeys(recipients, "queued")
        self.sent_at[message_id] = self.now

    @rule(target=messages, sender=agents, to=agents | st.just("*"), key=st.none() | st.sampled_from("xy"))
    def send(self, sender, to, key):
        mail = {"from_agent_id": sender, "to_agent_id": to, "fleet_id": "f", "type": "alert", "payload": ""}
        sent = self.call("send_message", **mail, idempotency_key=key and key + to).message_id
        if key and (sender, to, key) in self.keys:
            assert sent == self.keys[sender, to, key]
        else:
            assert sent not in self.states
            self.keys[sender, to, key] = sent
            self.note(sent, sender, to)
        return sent

    @rule(recipients=st.lists(agents | st.just("typo"), max_size=4))
    def send_batch(self, recipients):
        batch = [{"to_agent_id": to, "fleet_id": "f", "type": "result", "payload": ""} for to in recipients]
        with pytest.raises(MeshError) if "typo" in recipients else contextlib.nullcontext():
            for sent, to in zip(self.call("send_messages", messages=batch).results, recipients, strict=True):
                self.note(sent.message_id, None, to)

    @rule(agent=agents, limit=st.integers(1, 5))
    def read(self, agent, limit):
        waiting = [m for m, states in self.states.items() if states.get(agent) in ("queued", "delivered")]
        inbox = self.call("get_inbox", agent_id=agent, limit=limit)
        assert ([message.id for message in inbox.messages], inbox.more) == (
            waiting[:limit],
            len(waiting) > limit,
        )
        for message_id in waiting[:limit]:
            self.states[message_id][agent] = "delivered"

    @rule(agent=agents, ago=st.integers(0, 20))
    def read_since(self, agent, ago):
        waiting = [m for m, states in self.states.items() if states.get(agent) in ("queued", "delivered")]
        later = [message_id for message_id in waiting if self.sent_at[message_id] > self.now - ago]
        assert [m.id for m in self.call("get_inbox", agent_id=agent, since=self.now - ago).messages] == later
        for message_id in later:
            self.states[message_id][agent] = "delivered"

    @rule(agent=agents, message_id=messages | proposals)
    def acknowledge(self, agent, message_id):
        assert self.call("ack_message", agent_id=agent, message_id=message_id).ok == (
            agent in self.states[message_id]
        )
        if agent in self.states[message_id]:
            self.states[message_id][agent] = "acknowledged"

    @rule(message_id=messages | proposals)
    def track(self, message_id):
        assert self.call("get_receipts", message_id=message_id).delivery == self.states[message_id]

    @rule(
        target=proposals,
        weights=st.fixed_dictionaries(dict.fromkeys(NAMES[1:], st.integers(1, 3))),
        share=st.floats(0.1, 1),
        signers=st.lists(st.sampled_from(NAMES[1:]), max_size=2, unique=True),
        policy=st.sampled_from(["abstain", "approve"]),
        lifetime=st.integers(1, 30),
    )
    def propose(self, weights, share, signers, policy, lifetime):
        council = Council(
            weights, max(1, int(share * sum(weights.values()))), signers, policy, self.now + lifetime
        )
        terms = {
            "quorum": council.quorum,
            "weights": weights,
            "required_signoffs": signers,
            "silence_policy": policy,
        }
        opened = self.call(
            "open_ratification", proposer="a", fleet_id="f", subject="s", deadline=council.deadline, **terms
        )
        self.note(opened.message_id, "a", "*")
        self.councils[opened.message_id] = council
        return opened.message_id

    @rule(
        message_id=proposals, votes=st.lists(st.tuples(st.sampled_from(NAMES[1:]), st.booleans()), max_size=4)
    )
    def vote(self, message_id, votes):
        council = self.councils[message_id]
        for voter, approve in votes:
            council.settle(self.now)
            if council.status == "open":
                council.votes[voter] = approve
                council.settle(self.now)
            reply = self.call("cast_vote", agent_id=voter, message_id=message_id, approve=approve)
            assert (reply.ok, reply.status) == (council.votes.get(voter) == approve, council.status)
            assert reply.tally.approvals == sorted(v for v in council.votes if council.votes[v])
            assert reply.tally.declines == sorted(v for v in council.votes if not council.votes[v])

    @rule(elapsed=st.integers(-5, 10), sweep=st.booleans())
    def wait(self, elapsed, sweep):
        self.now += elapsed  # a clock can be set back
        if sweep:
            were_open = {key: council for key, council in self.councils.items() if council.status == "open"}
            for council in were_open.values():
                council.settle(self.now)
            resolved = {key: council.status for key, council in were_open.items() if council.status != "open"}
            swept = self.call("sweep_ratifications")
            assert (swept.checked, swept.resolved) == (len(were_open), resolved)

    @invariant()
    def stored_flags_agree(self):
        stored = self.call("list_messages", cursor=0).messages
        expected = [(key, set(states.values()) == {"acknowledged"}) for key, states in self.states.items()]
        assert [(message.id, message.acknowledged) for message in stored] == expected


TestPost = Post.TestCase
TestPost.settings = settings(max_examples=40, stateful_step_count=30)
