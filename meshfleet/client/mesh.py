"""The typed Trio client: `async with meshfleet.connect() as mesh`."""

import contextlib
import functools
import os
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any, Generic, ParamSpec, TypeVar

import msgspec
import trio

from meshfleet.client.blocking import request_line, result_in
from meshfleet.client.connection import open_connection
from meshfleet.model.errors import InvalidRequest, Unavailable
from meshfleet.model.lines import Lines
from meshfleet.model.mail import Message
from meshfleet.model.wire import LONGEST_WAIT_MS
from meshfleet.tools import (
    councils,
    fleets,
    health,
    history,
    mail,
    merging,
    metrics,
    personas,
    results,
    routing,
    status,
    streams,
    templates,
    upkeep,
)
from meshfleet.tools.registry import Operation

P = ParamSpec("P")
R = TypeVar("R")


class _Remote(Generic[P, R]):
    """An operation as a method. It takes the fields of the operation's request, and returns its reply."""

    def __init__(self, operation: Operation[P, R]) -> None:
        self._operation = operation
        self.__doc__ = operation.run.__doc__

    def __get__(self, client: "Client", owner: type) -> Callable[P, Awaitable[R]]:
        operation = self._operation

        async def method(*args: P.args, **kwargs: P.kwargs) -> R:
            try:
                request = operation.request(*args, **kwargs)
            except TypeError as error:
                raise InvalidRequest(f"{operation.name}: {error}") from None
            return msgspec.json.decode(await client._exchange(operation.name, request), type=operation.reply)

        return method


class Client:
    """Every operation, as a method that raises `MeshError`. Tasks may share one, and cancel their calls."""

    ack_message = _Remote(mail.ack_message)
    attach_agent = _Remote(fleets.attach_agent)
    cancel_fleet = _Remote(fleets.cancel_fleet)
    cast_vote = _Remote(councils.cast_vote)
    collect_results = _Remote(results.collect_results)
    delete_fleet_template = _Remote(templates.delete_fleet_template)
    diff_fleet = _Remote(merging.diff_fleet)
    export_ledger = _Remote(upkeep.export_ledger)
    fleet_status = _Remote(status.fleet_status)
    follow_up = _Remote(fleets.follow_up)
    get_fleet_timeout_ms = _Remote(fleets.get_fleet_timeout_ms)
    get_health = _Remote(health.get_health)
    get_inbox = _Remote(mail.get_inbox)
    get_metrics = _Remote(metrics.get_metrics)
    get_receipts = _Remote(mail.get_receipts)
    import_ledger = _Remote(upkeep.import_ledger)
    list_agents = _Remote(personas.list_agents)
    list_fleet_templates = _Remote(templates.list_fleet_templates)
    list_fleets = _Remote(status.list_fleets)
    list_messages = _Remote(history.list_messages)
    merge_fleet = _Remote(merging.merge_fleet)
    open_ratification = _Remote(councils.open_ratification)
    ping = _Remote(health.ping)
    prune_ledger = _Remote(upkeep.prune_ledger)
    read_events = _Remote(history.read_events)
    read_output = _Remote(results.read_output)
    receipt = _Remote(mail.receipt)
    record_routing_outcome = _Remote(routing.record_routing_outcome)
    register_capability = _Remote(routing.register_capability)
    resume_fleet = _Remote(fleets.resume_fleet)
    route_work = _Remote(routing.route_work)
    save_fleet_template = _Remote(templates.save_fleet_template)
    send_message = _Remote(mail.send_message)
    send_messages = _Remote(mail.send_messages)
    set_fleet_timeout = _Remote(fleets.set_fleet_timeout)
    spawn_fleet = _Remote(fleets.spawn_fleet)
    spawn_from_template = _Remote(templates.spawn_from_template)
    stop_daemon = _Remote(health.stop_daemon)
    subscribe_fleet = _Remote(streams.subscribe_fleet)
    subscribe_inbox = _Remote(streams.subscribe_inbox)
    sweep_ratifications = _Remote(councils.sweep_ratifications)
    tally_ratification = _Remote(councils.tally_ratification)
    verify_ledger = _Remote(upkeep.verify_ledger)
    wait_fleet = _Remote(results.wait_fleet)

    def __init__(self, open_socket: Callable[[], socket.socket]) -> None:
        self._open_socket = open_socket
        self._idle: list[Lines] = []  # a connection carries one call at a time

    async def call(self, operation: str, /, **arguments: object) -> Any:
        """An operation by name, with plain JSON for a reply."""
        return msgspec.json.decode(await self._exchange(operation, arguments))

    async def inbox(self, agent_id: str | None = None, fleet_id: str | None = None) -> AsyncIterator[Message]:
        """Each unacknowledged message and then each new one, once and in order, through daemon restarts."""
        cursor = 0
        while True:
            try:
                batch = await self.get_inbox(
                    agent_id=agent_id, fleet_id=fleet_id, cursor=cursor, wait_ms=LONGEST_WAIT_MS
                )
            except Unavailable:
                await self.ping()  # raises if the daemon cannot come back
                continue
            for message in batch.messages:
                fleet_id = fleet_id or message.fleet_id
                yield message
            cursor = batch.cursor

    async def _exchange(self, operation: str, arguments: object) -> bytes | bytearray:
        request = request_line(operation, msgspec.json.encode(arguments))
        while True:
            was_idle = bool(self._idle)
            lines = self._idle.pop() if was_idle else await self._connect()
            reply = None
            try:
                await lines.send(request)
                reply = await lines.receive()
            except trio.BrokenResourceError:
                if was_idle:  # the daemon left without reading this call
                    continue
            finally:
                if reply is None:
                    lines.close()
            if reply is not None:
                self._idle.append(lines)
            return result_in(reply)

    async def _connect(self) -> Lines:
        connection = await trio.to_thread.run_sync(self._open_socket)
        return Lines(trio.SocketStream(trio.socket.from_stdlib_socket(connection)))

    def _close(self) -> None:
        while self._idle:
            self._idle.pop().close()


@contextlib.asynccontextmanager
async def connect(*, env: Mapping[str, str] = os.environ, cwd: str | None = None) -> AsyncIterator[Client]:
    """Connect to the daemon of `env`'s home, and start it if need be. Agents run in `cwd`, with `env`."""
    client = Client(functools.partial(open_connection, "operations", env, cwd))
    try:
        await client.ping()
        yield client
    finally:
        client._close()
