"""Saved fleets."""

from meshfleet.model.spec import FleetSpec
from meshfleet.tools.caller import Caller


def expand(caller: Caller, given: FleetSpec, template: str | None, variables: dict[str, str]) -> FleetSpec:
    """The fleet that a call of `spawn_fleet` asks for."""
    return given
