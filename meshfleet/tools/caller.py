"""The other end of a connection: a user's client, or an agent."""

import os
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field

from meshfleet.fleets.mesh import Mesh
from meshfleet.fleets.sponsor import Environment, Sponsor, load_environment
from meshfleet.ledger.lookup import find_agent, find_fleet_id, recent_fleets
from meshfleet.ledger.store import Store
from meshfleet.mail.addresses import resolve
from meshfleet.model.errors import InvalidRequest, Refused
from meshfleet.model.mail import ORCHESTRATOR
from meshfleet.model.records import Agent, Fleet
from meshfleet.model.settings import Settings, load_settings


@dataclass(kw_only=True)
class Caller:
    mesh: Mesh
    cwd: str
    environment: Environment
    stream_port: Callable[[], Awaitable[int]]
    agent: Agent | None = None  # as it was when it connected
    last_fleet_id: str | None = None  # the one it spawned last
    endings_seen: dict[str, int] = field(default_factory=dict)  # by fleet, for `wait_fleet`
    _settings: tuple[int, Settings] | None = None

    @property
    def store(self) -> Store:
        return self.mesh.store

    @property
    def settings(self) -> Settings:
        """An editor stays connected for days, so an edit of `config.toml` counts from the next call."""
        if self.agent:
            return self.store.fleet(self.agent.fleet_id).settings
        home = self.mesh.home
        edited = os.stat(home.config).st_mtime_ns if os.path.exists(home.config) else 0
        if self._settings is None or self._settings[0] != edited:
            self._settings = edited, load_settings(home, self.environment.variables)
        return self._settings[1]

    def sponsor(self) -> Sponsor:
        """An agent passes on what its fleet was given, and not what its CLI left of that."""
        if self.agent is None:
            return Sponsor(self.mesh.home, self.cwd, self.environment, self.settings)
        environment = load_environment(self.mesh.home, self.agent.fleet_id)
        if environment is None:
            raise Refused("Your fleet has ended, so you cannot start more work.")
        return Sponsor(self.mesh.home, self.cwd, environment, self.settings, self.agent.id)

    def usual_fleet(self, given: str | None) -> str | None:
        """The fleet given, else an agent's own, else the one that this client spawned last."""
        if given is not None:
            return find_fleet_id(self.store, given, self.cwd)
        return self.agent.fleet_id if self.agent else self.last_fleet_id

    def fleet_id(self, given: str | None) -> str:
        if fleet_id := self.usual_fleet(given):
            return fleet_id
        raise InvalidRequest("Pass fleet_id. list_fleets shows the ids and names.")

    def fleet(self, given: str) -> Fleet:
        return self.store.fleet(self.fleet_id(given))

    def managed_fleet(self, given: str) -> Fleet:
        fleet = self.fleet(given)
        self.require_charge_of(fleet)
        return fleet

    def find_agent(self, given: str, fleet: str | None) -> Agent:
        return find_agent(self.store, given, [self.fleet_id(fleet)] if fleet else self._likely_fleets())

    def _likely_fleets(self) -> Iterator[str]:
        yield from filter(None, (self.last_fleet_id, self.agent.fleet_id if self.agent else None))
        yield from recent_fleets(self.store, self.cwd)

    def acting_as(self, given: str | None, fleet_id: str | None) -> str:
        """Whose mail or vote this is. A user may act for anyone; an agent only for itself."""
        if self.agent is None:
            return resolve(self.store, given or ORCHESTRATOR, fleet_id, self._likely_fleets())
        if given not in (None, self.agent.id) and resolve(self.store, given or "", fleet_id) != self.agent.id:
            raise Refused(
                f"You are {self.agent.label} ({self.agent.id}), and cannot act as another. Leave that id out."
            )
        return self.agent.id

    def require_charge_of(self, fleet: Fleet) -> None:
        """An agent manages only the fleets that it spawned, and theirs."""
        if self.agent and all(above.parent_agent_id != self.agent.id for above in self.store.lineage(fleet)):
            raise Refused(
                f"You did not spawn fleet {fleet.id}, so you cannot do that to it. Ask the orchestrator."
            )

    def scoped(self, *key: str) -> str:
        """An idempotency key that cannot collide with another agent's, or another operation's."""
        return "\n".join((self.agent.id if self.agent else "", *key))
