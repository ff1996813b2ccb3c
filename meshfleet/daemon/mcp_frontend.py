"""MCP on one connection. The SDK owns the protocol in both its eras; this gives it streams and tools."""

import functools
import itertools
from types import TracebackType
from typing import Any, Self

import msgspec
import trio
from mcp import types
from mcp.server import Server, ServerRequestContext
from mcp.shared.message import SessionMessage

import meshfleet
from meshfleet.actors.supervisor import background
from meshfleet.ledger.store import encode
from meshfleet.model.lines import Lines
from meshfleet.model.wire import error_line, request_id_in
from meshfleet.tools.caller import Caller
from meshfleet.tools.registry import answer, operations
from meshfleet.tools.schemas import tool_list

PROGRESS_SECONDS = 5

INSTRUCTIONS = (
    "Meshfleet runs coding agents in parallel, in this project's directory. Call spawn_fleet, then "
    "wait_fleet until it is done. Agents see only their own prompts, so make each one complete."
)

Context = ServerRequestContext[Any]


class _Frame(msgspec.Struct):
    """What a client may send. It answers no requests, because the server makes none."""

    method: str | None = None
    id: int | str | None = None
    params: dict[str, Any] | None = None
    result: Any = msgspec.UNSET
    error: Any = msgspec.UNSET


_decode = msgspec.json.Decoder(_Frame).decode


class _Transport:
    """Both of the SDK's streams, straight onto the socket, with no channel or task in between."""

    def __init__(self, lines: Lines) -> None:
        self._lines = lines

    async def receive(self) -> SessionMessage:
        return await self.__anext__()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> SessionMessage:
        while (line := await self._lines.receive()) is not None:
            try:
                frame = _decode(line)
            except msgspec.ValidationError as error:
                await self._reject(line, types.INVALID_REQUEST, f"Invalid request: {error}")
            except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
                await self._reject(line, types.PARSE_ERROR, f"Parse error: {error}")
            else:
                if frame.method and frame.id is not None:
                    request = types.JSONRPCRequest(
                        jsonrpc="2.0", id=frame.id, method=frame.method, params=frame.params
                    )
                    return SessionMessage(request)
                if frame.method:
                    return SessionMessage(
                        types.JSONRPCNotification(jsonrpc="2.0", method=frame.method, params=frame.params)
                    )
                if frame.result is frame.error is msgspec.UNSET:
                    await self._reject(line, types.INVALID_REQUEST, "Invalid request: it has no method")
        raise StopAsyncIteration

    async def _reject(self, line: bytearray, code: int, text: str) -> None:
        if line.strip():
            await self._lines.send(error_line(request_id_in(bytes(line)), code, text))

    async def send(self, item: SessionMessage, /) -> None:
        message = item.message
        if isinstance(message, types.JSONRPCResponse):
            line = encode({"jsonrpc": "2.0", "id": message.id, "result": message.result})
        elif isinstance(message, types.JSONRPCError) and message.error.code == types.CONNECTION_CLOSED:
            return  # the daemon is leaving, and the relay says better what that means for the call
        else:
            line = message.model_dump_json(by_alias=True, exclude_unset=True).encode()
        await self._lines.send(line)

    async def aclose(self) -> None:
        """The socket is its acceptor's to close."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self,
        exc_type: type[BaseException] | None,
        exc_val: BaseException | None,
        exc_tb: TracebackType | None,
    ) -> None:
        return None


@functools.cache
def _tools(*, for_agent: bool) -> types.ListToolsResult:
    return types.ListToolsResult.model_validate({"tools": tool_list(for_agent=for_agent)})


async def serve_mcp(caller: Caller, lines: Lines) -> None:
    async def list_tools(
        context: Context, params: types.PaginatedRequestParams | None
    ) -> types.ListToolsResult:
        return _tools(for_agent=caller.agent is not None)

    async def call_tool(context: Context, params: types.CallToolRequestParams) -> types.CallToolResult:
        op = operations().get(params.name)
        if op and op.waits and context.meta and "progress_token" in context.meta:
            async with background() as nursery:
                nursery.start_soon(_report_progress, context)
                reply, failed = await answer(caller, params.name, params.arguments or {})
        else:
            reply, failed = await answer(caller, params.name, params.arguments or {})
        return types.CallToolResult(content=[types.TextContent(text=reply.decode())], is_error=failed)

    server = Server(
        "meshfleet",
        version=meshfleet.__version__,
        instructions=None if caller.agent else INSTRUCTIONS,
        on_list_tools=list_tools,
        on_call_tool=call_tool,
    )
    server.middleware.clear()  # tracing, for which the daemon has no exporter
    transport = _Transport(lines)
    await server.run(transport, transport, server.create_initialization_options())


async def _report_progress(context: Context) -> None:
    for beats in itertools.count(1):
        await trio.sleep(PROGRESS_SECONDS)
        await context.session.report_progress(beats * PROGRESS_SECONDS, message="still running")
