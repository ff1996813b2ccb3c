"""Websocket streams, read with the `websockets` library, which shares no code with the server's."""

import contextlib
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import psutil
import pytest
from harness import gated, idle, until
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException
from websockets.sync.client import connect

from meshfleet.model.errors import Unavailable


def send(mesh, to, payload):
    return mesh.call("send_message", to_agent_id=to, type="alert", payload=payload)["message_id"]


def frame(stream):
    text = stream.recv(timeout=40)
    assert isinstance(text, str)
    return json.loads(text)


def test_a_stream_replays_pushes_takes_acks_and_resumes_after_a_restart(mesh):
    _, (a, b) = mesh.spawn(*idle("a", "b"))
    mesh.call("ack_message", agent_id=a, message_id=send(mesh, a, "dealt with"))
    old, foreign = send(mesh, a, "old"), send(mesh, b, "not for a")
    url = mesh.call("subscribe_inbox", agent_id=a)["stream_url"]
    assert url.startswith("ws://127.0.0.1:")
    with contextlib.ExitStack() as stack:
        streams = [stack.enter_context(connect(url)) for _ in range(7)]
        assert {frame(stream)["message"]["payload"] for stream in streams} == {"old"}
        send(mesh.mcp(), a, "é" * 30_000)
        live, *_ = [frame(stream) for stream in streams]
        assert live["message"]["payload"] == "é" * 30_000
        stream = streams[0]
        for message_id, ok in ((old, True), (foreign, False)):
            stream.send(json.dumps({"type": "ack", "message_id": message_id}))
            assert frame(stream) == {"type": "acked", "message_id": message_id, "ok": ok}
        stream.send("nonsense")
        assert frame(stream)["type"] == "error"
        assert mesh.call("get_receipts", message_id=live["message"]["id"])["delivery"] == {a: "delivered"}
        mesh.kill_daemon()
    send(mesh, a, "while away")
    with connect(url) as replaying, connect(f"{url}&cursor={live['cursor']}") as resuming:
        assert frame(replaying) == live
        assert frame(resuming)["message"]["payload"] == "while away"


def test_a_fleets_events_are_streamed(mesh):
    fleet, _ = mesh.spawn(gated())
    mesh.spawn(*idle("elsewhere"))
    with connect(mesh.call("subscribe_fleet", fleet_id=fleet)["stream_url"]) as stream:
        events = [frame(stream)["event"]]
        (mesh.project / "gate").touch()
        while events[-1]["event"] != "fleet_completed":
            events.append(frame(stream)["event"])
    assert events == mesh.events(fleet)


def test_the_handshake_refuses_strangers_and_survives_junk(mesh):
    _, (a, b) = mesh.spawn(*idle("a", "b"))
    url = mesh.call("subscribe_inbox", agent_id=a)["stream_url"]
    pid = mesh.call("get_health")["pid"]
    for wrong, origin, status in [
        (url.partition("?")[0], None, 401),
        (url.replace(a, b), None, 401),
        (url[:-1] + "é", None, 401),
        (url, "https://example.com", 403),
        (url, "http://127.0.0.1.example.com", 403),
        (url, "null", 403),
        (url, "http://[", 403),
        (url + "&cursor=-1", None, 400),
    ]:
        with pytest.raises(InvalidStatus) as refused:
            connect(wrong, origin=origin).close()
        assert refused.value.response.status_code == status
    for junk in (
        b"GET / HTTP/1.1\r\nHost: x\r\n\r\n",
        b"GET / HTTP/1.1\r\nbad header\r\n\r\n",
        b"\xff" * 100 + b"\r\n\r\n",
    ):
        with (
            socket.create_connection(("127.0.0.1", urlsplit(url).port)) as raw,
            contextlib.suppress(ConnectionError),
        ):
            raw.sendall(junk)
            assert b"101" not in raw.recv(1000)
    with connect(url, origin="http://localhost:3000") as stream, pytest.raises(ConnectionClosed):
        stream.send("x" * 5000)
        frame(stream)
    assert mesh.call("get_health")["pid"] == pid


def test_a_subscriber_that_stalls_costs_little_delays_nobody_and_loses_nothing(mesh):
    _, (agent,) = mesh.spawn(*idle("a"))
    url = mesh.call("subscribe_inbox", agent_id=agent)["stream_url"]
    daemon = psutil.Process(mesh.call("get_health")["pid"])
    with connect(url, max_queue=1, compression=None) as stalled, connect(url, compression=None) as prompt:
        before = daemon.memory_info().rss
        sent = []
        for _ in range(800):  # about 50 MB
            sent.append(send(mesh, agent, "x" * 65_000))
            assert frame(prompt)["message"]["id"] == sent[-1]
        assert daemon.memory_info().rss - before < 15 * 2**20
        assert [frame(stalled)["message"]["id"] for _ in sent] == sent


def test_ten_thousand_messages_from_eight_clients_arrive_in_order_through_a_crash(mesh):
    fleet, (target, *senders) = mesh.spawn(*idle(*"t12345678"))
    url = mesh.call("subscribe_inbox", agent_id=target)["stream_url"]
    each, total = 1250, 10_000
    halfway, resent = threading.Event(), []

    def sender(agent, client):
        for number in range(each):
            mail = {"from_agent_id": agent, "to_agent_id": target, "type": "result", "payload": str(number)}
            while True:
                try:
                    client.call("send_message", **mail, fleet_id=fleet, idempotency_key=str(number))
                    break
                except Unavailable:
                    resent.append(number)
            if number == each // 2:
                halfway.set()
        client.call("send_message", **mail, fleet_id=fleet, idempotency_key=str(number))

    def poller():
        client, seen, cursor = mesh.client(), [], 0
        while len(seen) < total:
            with contextlib.suppress(Unavailable):
                reply = client.call("get_inbox", agent_id=target, cursor=cursor, wait_ms=1000)
                seen, cursor = seen + reply["messages"], reply["cursor"]
        return seen

    def subscriber():
        seen = []

        def read_on():
            with (
                contextlib.suppress(OSError, WebSocketException),
                connect(f"{url}&cursor={seen[-1]['seq'] if seen else 0}") as stream,
            ):
                while len(seen) < total:
                    seen.append(frame(stream)["message"])
            return len(seen) == total

        until(read_on, seconds=80)
        return seen

    clients = [mesh.mcp() for _ in senders]
    with ThreadPoolExecutor(10) as pool:
        readers = [pool.submit(poller), pool.submit(subscriber)]
        sending = [pool.submit(sender, *pair) for pair in zip(senders, clients, strict=True)]
        assert halfway.wait(80)
        mesh.kill_daemon()
        for done in sending:
            done.result()
        polled, pushed = (reader.result() for reader in readers)
    assert resent and polled == pushed and mesh.call("get_health")["messages"] == total
    for agent in senders:
        assert [int(m["payload"]) for m in pushed if m["from_agent_id"] == agent] == list(range(each))
