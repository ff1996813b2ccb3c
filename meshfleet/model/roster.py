"""What the ledger stores about who can do what, and about saved fleets."""

from meshfleet.model.records import Record
from meshfleet.model.spec import AgentSpec, FleetOptions, FleetSpec


class Capability(Record, kw_only=True):
    agent_id: str
    fleet_id: str
    role: str
    skills: list[str]
    model: str | None = None
    context_window: int | None = None
    registered_at: int


class Template(FleetOptions, kw_only=True, forbid_unknown_fields=False):
    """One version of a saved fleet: its options, and the fields below."""

    name: str
    version: int
    description: str
    agents: list[AgentSpec]
    created_at: int

    @property
    def spec(self) -> FleetSpec:
        options = {name: getattr(self, name) for name in FleetOptions.__struct_fields__}
        return FleetSpec(**options, agents=self.agents)
