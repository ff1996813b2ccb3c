"""One definition for each operation. The MCP tools, their reference and the clients all derive from it."""

import contextlib
import functools
import importlib
import inspect
import logging
import pkgutil
import sqlite3
import typing
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Annotated, Any, Generic, Literal, ParamSpec, TypeVar

import msgspec

import meshfleet.tools
from meshfleet.ledger.store import encode
from meshfleet.mail.inboxes import unread_count
from meshfleet.model.errors import InvalidRequest, MeshError, NotFound, Refused, StorageError
from meshfleet.model.parsing import parse, suggestion
from meshfleet.model.spec import Arguments
from meshfleet.model.wire import LONGEST_WAIT_MS
from meshfleet.tools.caller import Caller

P = ParamSpec("P")
A = TypeVar("A", bound=Arguments)
R = TypeVar("R")

log = logging.getLogger(__name__)

Id = Annotated[str, msgspec.Meta(min_length=1, max_length=200)]
Count = Annotated[int, msgspec.Meta(ge=0, le=2**53)]
Limit = Annotated[int, msgspec.Meta(ge=1, le=2**53)]


def seconds_to_wait(milliseconds: int) -> float:
    return min(milliseconds, LONGEST_WAIT_MS) / 1000


@dataclass(frozen=True)
class Operation(Generic[P, R]):
    run: Callable[[Caller, Any], Awaitable[R]]
    request: Callable[P, Arguments]
    agents: Literal["listed", "allowed", "refused"]
    listed: bool
    waits: bool
    read_only: bool

    @property
    def name(self) -> str:
        return self.run.__name__

    @property
    def description(self) -> str:
        """The first paragraph of the docstring: what a model reads. The rest is for the reference."""
        return " ".join((inspect.getdoc(self.run) or "").split("\n\n")[0].split())

    @functools.cached_property
    def reply(self) -> type[R]:
        return typing.cast(type[R], typing.get_type_hints(self.run)["return"])

    async def __call__(self, caller: Caller, arguments: object) -> R:
        if caller.agent and self.agents == "refused":
            raise Refused(f"{self.name} is not for agents. Ask the orchestrator.")
        return await self.run(caller, parse(arguments, typing.cast(type[Arguments], self.request)))


_OPERATIONS: dict[str, Operation[..., Any]] = {}


def operation(
    request: Callable[P, A],
    *,
    agents: Literal["listed", "allowed", "refused"] = "allowed",
    listed: bool = True,
    waits: bool = False,
    read_only: bool = False,
) -> Callable[[Callable[[Caller, A], Awaitable[R]]], Operation[P, R]]:
    """Define an operation.

    `agents` says whether it is in an agent's short tool list, merely open to agents, or closed to them.
    `listed` says whether it is in a user's tool list. `waits` is for one that may take seconds.
    """

    def define(run: Callable[[Caller, A], Awaitable[R]]) -> Operation[P, R]:
        defined: Operation[P, R] = Operation(run, request, agents, listed, waits, read_only)
        _OPERATIONS[run.__name__] = defined
        return defined

    return define


@functools.cache
def operations() -> dict[str, Operation[..., Any]]:
    for module in pkgutil.iter_modules(meshfleet.tools.__path__):
        importlib.import_module(f"meshfleet.tools.{module.name}")
    return dict(sorted(_OPERATIONS.items()))


async def answer(caller: Caller, name: str, arguments: object) -> tuple[bytes, bool]:
    """Run an operation, and return its reply as JSON and whether that is an error."""
    if caller.agent:
        caller.mesh.ledger.announce(("call", caller.agent.id))  # a sign of life
    try:
        if name not in operations():
            raise NotFound(f"There is no tool `{name:.100}`. {suggestion(name, operations())}")
        reply, failed = encode(await operations()[name](caller, arguments)), False
    except MeshError as error:
        reply, failed = error_reply(error), True
    except UnicodeEncodeError as error:  # JSON cannot hold such text, so it came from the file system
        reply, failed = error_reply(InvalidRequest(f"{error.object!a:.300} is not UTF-8. Rename it.")), True
    except (sqlite3.Error, OSError) as error:
        log.exception("%s failed", name)
        reply, failed = error_reply(StorageError(f"{name} failed: {error}")), True
    except Exception as error:
        log.exception("%s failed", name)
        fault = MeshError(
            f"{name} hit a fault in Meshfleet ({type(error).__name__}). See {caller.mesh.home.log}."
        )
        reply, failed = error_reply(fault), True
    if caller.agent and (unread := await _unread(caller, caller.agent.id)):
        reply = b'%s,"unread_mail":%d}' % (reply[:-1], unread)
    return reply, failed


async def _unread(caller: Caller, inbox: str) -> int:
    if unread := unread_count(caller.store, inbox):
        # This very reply may deliver some. Counting in the writer comes after that is noted.
        with contextlib.suppress(StorageError):
            return await caller.mesh.ledger.write(lambda tx: unread_count(tx, inbox))
    return unread


def error_reply(error: MeshError) -> bytes:
    return encode({"error": str(error).encode(errors="replace").decode(), "code": error.code})
