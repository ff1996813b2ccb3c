"""MCP on one connection. The SDK owns the protocol in both its eras; this gives it the tools."""

import functools
import itertools
from typing import Any

import trio
from mcp import MCPError, types
from mcp.server import Server, ServerRequestContext
from mcp.server.connection import Connection
from mcp.server.runner import ServerRunner, modern_on_request
from mcp.shared.dispatcher import DispatchContext
from mcp.shared.inbound import InboundLadderRejection, classify_inbound_request

import meshfleet
from meshfleet.actors.supervisor import background
from meshfleet.daemon.dispatcher import Params, Peer, dispatch
from meshfleet.model.lines import Lines
from meshfleet.tools.caller import Caller
from meshfleet.tools.registry import answer, operations
from meshfleet.tools.schemas import tool_list

PROGRESS_SECONDS = 5

INSTRUCTIONS = (
    "Meshfleet runs coding agents in parallel, in this project's directory. Call spawn_fleet, then "
    "wait_fleet until it is done. Agents see only their own prompts, so make each one complete."
)

Context = ServerRequestContext[Caller]


async def serve_mcp(caller: Caller, lines: Lines) -> None:
    server = _server(for_agent=caller.agent is not None)
    handshaking = ServerRunner(server, Connection.for_loop(Peer(lines)), caller)
    stateless = modern_on_request(server, caller)

    async def on_request(exchange: DispatchContext[Any], method: str, params: Params) -> dict[str, Any]:
        """Each request picks its era, because a client may try `server/discover` and then `initialize`."""
        meta = params and params.get("_meta")
        if method == "initialize" or not (isinstance(meta, dict) and types.PROTOCOL_VERSION_META_KEY in meta):
            return await handshaking.on_request(exchange, method, params)
        route = classify_inbound_request({"method": method, "params": params})
        if isinstance(route, InboundLadderRejection):
            raise MCPError(code=route.code, message=route.message, data=route.data)
        return await stateless(exchange, method, params)

    await dispatch(lines, on_request, handshaking.on_notify)


@functools.cache
def _server(*, for_agent: bool) -> Server[Caller]:
    tools = types.ListToolsResult.model_validate({"tools": tool_list(for_agent=for_agent)})

    async def list_tools(
        context: Context, params: types.PaginatedRequestParams | None
    ) -> types.ListToolsResult:
        return tools

    server = Server[Caller](
        "meshfleet",
        version=meshfleet.__version__,
        instructions=None if for_agent else INSTRUCTIONS,
        on_list_tools=list_tools,
        on_call_tool=_call_tool,
    )
    server.middleware.clear()  # tracing, for which the daemon has no exporter
    return server


async def _call_tool(context: Context, params: types.CallToolRequestParams) -> types.CallToolResult:
    caller, op = context.lifespan_context, operations().get(params.name)
    if op and op.waits and context.meta and "progress_token" in context.meta:
        async with background() as nursery:
            nursery.start_soon(_report_progress, context)
            reply, failed = await answer(caller, params.name, params.arguments or {})
    else:
        reply, failed = await answer(caller, params.name, params.arguments or {})
    return types.CallToolResult(content=[types.TextContent(text=reply.decode())], is_error=failed)


async def _report_progress(context: Context) -> None:
    for beats in itertools.count(1):
        await trio.sleep(PROGRESS_SECONDS)
        await context.session.report_progress(beats * PROGRESS_SECONDS, message="still running")
