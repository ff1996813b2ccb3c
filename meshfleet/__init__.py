"""Supervised fleets of coding agents. Programs start at `meshfleet.connect`."""

__version__ = "1.0.0"
__all__ = ["AgentSpec", "Client", "MeshError", "connect"]

# The relay and the keeper import this package too, so it loads nothing until it is asked, not even `typing`.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from meshfleet.client.mesh import Client, connect
    from meshfleet.model.errors import MeshError
    from meshfleet.model.spec import AgentSpec
else:

    def __getattr__(name: str) -> object:
        import importlib

        homes = {"AgentSpec": "model.spec", "MeshError": "model.errors"}
        if name not in __all__:
            raise AttributeError(f"module 'meshfleet' has no attribute {name!r}")
        return getattr(importlib.import_module(f"meshfleet.{homes.get(name, 'client.mesh')}"), name)
