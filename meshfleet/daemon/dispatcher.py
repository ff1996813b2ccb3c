"""JSON-RPC over a socket, as the SDK's `Dispatcher`: the layer below MCP, which knows no method's meaning.

The SDK's own passes each message through two channels, two cancel scopes and three pydantic models,
which costs more than the rest of a call together.
"""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import anyio
import msgspec
import trio
from mcp import types
from mcp.shared.dispatcher import CallOptions, OnNotify, OnRequest
from mcp.shared.exceptions import NoBackChannelError
from mcp.shared.jsonrpc_dispatcher import (
    cancelled_request_id_from_params,
    handler_exception_to_error_data,
    progress_token_from_params,
)
from mcp.shared.transport_context import TransportContext

from meshfleet.actors.supervisor import background
from meshfleet.ledger.store import encode
from meshfleet.model.lines import Lines
from meshfleet.model.wire import error_line, request_id_in

log = logging.getLogger(__name__)

# Past this many open calls a client is not read, so one that reads no replies costs bounded memory.
MAX_CALLS = 256

Params = Mapping[str, Any] | None


class _Frame(msgspec.Struct):
    method: str | None = None
    id: int | str | None = None
    params: dict[str, Any] | None = None
    result: Any = msgspec.UNSET
    error: Any = msgspec.UNSET


_decode = msgspec.json.Decoder(_Frame).decode


@dataclass(slots=True)
class Peer:
    """The way back to the client. It carries notifications only: Meshfleet asks its clients nothing."""

    lines: Lines

    async def send_raw_request(
        self, method: str, params: Params, opts: CallOptions | None = None
    ) -> dict[str, Any]:
        raise NoBackChannelError(method)

    async def notify(self, method: str, params: Params, opts: CallOptions | None = None) -> None:
        await self.lines.send(encode({"jsonrpc": "2.0", "method": method, "params": params or {}}))


@dataclass(slots=True)
class _Exchange(Peer):
    request_id: int | str | None
    params: Params

    transport = TransportContext(kind="stdio", can_send_request=False)
    can_send_request = False
    message_metadata = None

    @property
    def cancel_requested(self) -> anyio.Event:
        return anyio.Event()  # never set, because a cancelled call is interrupted and need not ask

    async def progress(self, progress: float, total: float | None = None, message: str | None = None) -> None:
        if (token := progress_token_from_params(self.params)) is not None:
            fields = {"progressToken": token, "progress": progress, "total": total, "message": message}
            await self.notify("notifications/progress", {k: v for k, v in fields.items() if v is not None})


async def dispatch(lines: Lines, on_request: OnRequest, on_notify: OnNotify) -> None:
    """Serve until the client hangs up, which cancels its open calls. They start in the order they came."""
    calls: dict[int | str | None, trio.CancelScope] = {}
    room = trio.Semaphore(MAX_CALLS)

    async def call(exchange: _Exchange, method: str, scope: trio.CancelScope) -> None:
        try:
            with scope:
                reply = await _reply(exchange, method, on_request)
            if not scope.cancel_called:
                await lines.send(reply)
        finally:
            calls.pop(exchange.request_id, None)
            room.release()

    async with background() as nursery:
        while (line := await lines.receive()) is not None:
            if (frame := await _frame_in(line, lines)) is None or frame.method is None:
                continue
            exchange = _Exchange(lines, frame.id, frame.params)
            if frame.id is None and frame.method == "notifications/cancelled":
                if cancelled := calls.get(cancelled_request_id_from_params(frame.params)):
                    cancelled.cancel()
            elif frame.id is None:
                await on_notify(exchange, frame.method, frame.params)
            elif frame.method == "initialize":  # whatever follows must find it done
                await lines.send(await _reply(exchange, frame.method, on_request))
            else:
                try:
                    room.acquire_nowait()
                except trio.WouldBlock:
                    await room.acquire()
                calls[frame.id] = scope = trio.CancelScope()
                nursery.start_soon(call, exchange, frame.method, scope, name="call")


async def _frame_in(line: bytearray, lines: Lines) -> _Frame | None:
    """The line as a message. One that is not gets its error here."""
    try:
        frame = _decode(line)
    except msgspec.ValidationError as error:
        code, text = types.INVALID_REQUEST, f"Invalid request: {error}"
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        code, text = types.PARSE_ERROR, f"Parse error: {error}"
    else:
        if frame.method or frame.result is not msgspec.UNSET or frame.error is not msgspec.UNSET:
            return frame
        code, text = types.INVALID_REQUEST, "Invalid request: it has no method"
    if line.strip():
        await lines.send(error_line(request_id_in(bytes(line)), code, text))
    return None


async def _reply(exchange: _Exchange, method: str, on_request: OnRequest) -> bytes:
    try:
        outcome = {"result": await on_request(exchange, method, exchange.params)}
    except trio.BrokenResourceError:
        raise
    except Exception as fault:
        if (error := handler_exception_to_error_data(fault)) is None:
            log.exception("%s failed", method)
            error = types.ErrorData(code=types.INTERNAL_ERROR, message="Internal error. See daemon.log.")
        outcome = {"error": error.model_dump(mode="json", exclude_none=True)}
    return encode({"jsonrpc": "2.0", "id": exchange.request_id, **outcome})
