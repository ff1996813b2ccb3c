"""From a send to its websocket frame, for one subscriber and for many."""

import json
import resource

import trio
from trio_websocket import ConnectionClosed, HandshakeError, WebSocketConnection, connect_websocket_url

from meshfleet.actors.supervisor import background
from meshfleet.client.mesh import connect
from meshfleet.perf.bench import Bench, WorkloadFailed
from meshfleet.perf.load.inside import sample_async
from meshfleet.perf.work import commands

SPARE_DESCRIPTORS = 100


def websockets(bench: Bench) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (max(soft, bench.profile.subscribers + SPARE_DESCRIPTORS), hard)
    )
    try:
        trio.run(_push, bench)
    except* (ConnectionClosed, HandshakeError) as errors:
        raise WorkloadFailed(f"A subscriber lost its connection: {errors.exceptions[0]!r}") from None


async def _push(bench: Bench) -> None:
    report, profile = bench.report, bench.profile
    sockets: list[WebSocketConnection] = []
    wrong: list[str] = []
    async with (
        connect(env=bench.sandbox.env, cwd=str(bench.sandbox.project)) as mesh,
        background() as nursery,
    ):
        (agent,) = (await mesh.call("spawn_fleet", agents=commands(1, "sleep", "3600")))["agent_ids"]
        url = (await mesh.subscribe_inbox(agent_id=agent)).stream_url
        cursor = 0

        async def deliver() -> None:
            """Until the sender has its reply, and the last subscriber its frame."""
            nonlocal cursor
            sent = await mesh.send_message(to_agent_id=agent, type="alert", payload="x" * 200)
            for socket in sockets:
                frame = json.loads(await socket.get_message())
                cursor = frame["cursor"]
                if frame["message"]["id"] != sent.message_id:
                    wrong.append(f"{frame['message']['id']} came in place of {sent.message_id}")

        try:
            sockets.append(await connect_websocket_url(nursery, url))
            one = report.time("send to websocket delivery", await sample_async(deliver, profile.calls))
            report.gate("send to websocket delivery, p99", one.p99, under=5, unit="ms")
            while len(sockets) < profile.subscribers:
                sockets.append(await connect_websocket_url(nursery, f"{url}&cursor={cursor}"))
            fan_out = await sample_async(deliver, 2 * profile.starts)
            report.time(f"send to the last of {profile.subscribers:,} subscribers", fan_out)
            report.require("every subscriber gets every message, in order", wrong)
        finally:
            for socket in sockets:
                await trio.aclose_forcefully(socket)
