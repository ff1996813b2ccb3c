"""A model provider on loopback that follows scripts, in the wire formats of all four agent CLIs.

A script belongs to a marker: a word in the prompt. Each request takes the next step of the script
whose marker comes last in the user's text, so several agents, and several turns, can run at once.
"""

import itertools
import json
import re
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

INPUT_TOKENS, OUTPUT_TOKENS = 100, 20  # of every reply
UNKNOWN_MODEL = "no-such-model"


@dataclass(frozen=True)
class Reply:
    text: str = ""
    tool: str = ""  # the end of a tool's name, since each CLI has its own prefix for MCP tools
    arguments: dict = field(default_factory=dict)
    ending: str = "whole"  # or "length" (out of tokens), or "cut" (the stream just stops)
    status: int = 200
    silent: bool = False  # never answer


def call(tool, /, **arguments):
    return Reply(tool=tool, arguments=arguments)


def strings(value):
    """Every string in a JSON value, in order."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from strings(item)


@dataclass(frozen=True)
class Request:
    path: str
    body: dict

    @property
    def model(self):
        return self.body.get("model") or re.search(r"models/([^:]+)", self.path)[1]

    @property
    def messages(self):
        return self.body.get("messages") or self.body.get("input") or self.body.get("contents") or []

    @property
    def text(self):
        """All that the model was sent."""
        return "\n".join(strings(self.body))

    @property
    def user_text(self):
        """The user's words, without the tool results that some formats send in the user's name."""
        texts = []
        for message in self.messages:
            if message.get("role") == "user":
                content = message.get("content") or message.get("parts") or ""
                texts += [content] if isinstance(content, str) else [part.get("text", "") for part in content]
        return "\n".join(texts)

    @property
    def tools(self):
        """The tools on offer: name to (namespace, name within it)."""
        offered = {}
        listed = [self.body, *self.messages]
        for tool in itertools.chain.from_iterable(holder.get("tools", []) for holder in listed):
            namespace = tool["name"] if tool.get("type") == "namespace" else None
            for one in tool.get("tools") or tool.get("functionDeclarations") or [tool.get("function", tool)]:
                name = one.get("name", one.get("type", ""))
                offered[f"{namespace}__{name}" if namespace else name] = (namespace, name)
        return offered

    def find(self, pattern):
        """The first group of the last match of `pattern`, such as an id in a tool's result."""
        return re.findall(pattern, "\n".join(strings(self.messages)))[-1]


def chat_completion(reply, namespace, name, serial):
    delta = {"role": "assistant", "content": reply.text}
    if name:
        function = {"name": name, "arguments": json.dumps(reply.arguments)}
        delta["tool_calls"] = [{"index": 0, "id": f"call_{serial}", "type": "function", "function": function}]
    yield {"choices": [{"index": 0, "delta": delta}]}
    reason = "tool_calls" if name else "length" if reply.ending == "length" else "stop"
    usage = {"prompt_tokens": INPUT_TOKENS, "completion_tokens": OUTPUT_TOKENS}
    yield {"choices": [{"index": 0, "delta": {}, "finish_reason": reason}], "usage": usage}


def anthropic_message(reply, namespace, name, serial):
    usage = {"input_tokens": INPUT_TOKENS, "output_tokens": 1}
    message = {"id": f"msg_{serial}", "role": "assistant", "model": "claude-sonnet-4-5", "content": []}
    yield {"type": "message_start", "message": message | {"type": "message", "usage": usage}}
    blocks = []
    if reply.text or not name:
        blocks.append(({"type": "text", "text": ""}, {"type": "text_delta", "text": reply.text}))
    if name:
        use = {"type": "tool_use", "id": f"toolu_{serial}", "name": name, "input": {}}
        blocks.append((use, {"type": "input_json_delta", "partial_json": json.dumps(reply.arguments)}))
    for index, (block, delta) in enumerate(blocks):
        yield {"type": "content_block_start", "index": index, "content_block": block}
        yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    reason = "tool_use" if name else "max_tokens" if reply.ending == "length" else "end_turn"
    yield {
        "type": "message_delta",
        "delta": {"stop_reason": reason},
        "usage": {"output_tokens": OUTPUT_TOKENS},
    }
    yield {"type": "message_stop"}


def openai_response(reply, namespace, name, serial):
    yield {"type": "response.created", "response": {"id": f"resp_{serial}"}}
    if reply.text:
        content = [{"type": "output_text", "text": reply.text}]
        item = {"type": "message", "id": f"msg_{serial}", "role": "assistant", "content": content}
        yield {"type": "response.output_item.done", "item": item}
    if name:
        item = {"type": "function_call", "call_id": f"call_{serial}", "name": name, "namespace": namespace}
        yield {"type": "response.output_item.done", "item": item | {"arguments": json.dumps(reply.arguments)}}
    usage = {"input_tokens": INPUT_TOKENS, "output_tokens": OUTPUT_TOKENS}
    usage["total_tokens"] = sum(usage.values())
    yield {"type": "response.completed", "response": {"id": f"resp_{serial}", "usage": usage}}


def gemini_content(reply, namespace, name, serial):
    parts = [{"text": reply.text}] if reply.text or not name else []
    if name:
        parts.append({"functionCall": {"name": name, "args": reply.arguments}})
    yield {"candidates": [{"content": {"role": "model", "parts": parts}}]}
    usage = {"promptTokenCount": INPUT_TOKENS, "candidatesTokenCount": OUTPUT_TOKENS}
    usage["totalTokenCount"] = sum(usage.values())
    reason = "MAX_TOKENS" if reply.ending == "length" else "STOP"
    yield {"candidates": [{"finishReason": reason}], "usageMetadata": usage}


FORMATS = {
    "/chat/completions": chat_completion,
    "/messages": anthropic_message,
    "/responses": openai_response,
    ":streamGenerateContent": gemini_content,
}


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        with suppress(ConnectionError):  # tests stop agents in the middle of a request
            size = int(self.headers["Content-Length"])
            if len(body := self.rfile.read(size)) == size:
                self.answer(Request(self.path, json.loads(body)))

    def answer(self, request):
        route = request.path.partition("?")[0]
        events = next((events for ending, events in FORMATS.items() if route.endswith(ending)), None)
        reply = self.server.next_reply(request) if events else Reply(status=404)
        if reply.silent:
            self.server.closing.wait()
        elif reply.status != 200:
            error = {"code": reply.status, "type": "api_error", "message": f"scripted error {reply.status}"}
            self.send(reply.status, "application/json", json.dumps({"type": "error", "error": error}))
        else:
            offers = (found for name, found in request.tools.items() if f"_{name}".endswith(f"_{reply.tool}"))
            namespace, name = next(offers, (None, reply.tool)) if reply.tool else (None, "")
            stream = list(events(reply, namespace, name, next(self.server.serials)))
            frames = [
                (f"event: {event['type']}\n" if "type" in event else "") + f"data: {json.dumps(event)}\n\n"
                for event in (stream[:-1] if reply.ending == "cut" else stream)
            ]
            self.send(200, "text/event-stream", "".join(frames))

    def send(self, status, kind, text):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(text.encode())))
        self.end_headers()
        self.wfile.write(text.encode())


class ScriptedModel(ThreadingHTTPServer):
    """Serves while it is used as a context manager."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.scripts = {}
        self.requests = {}  # by marker
        self.serials = itertools.count()
        self.closing = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def script(self, *steps):
        """Return a new marker for `steps`, of which the last repeats.

        A step is a Reply, a text to say, or a function from the Request to one of those.
        """
        marker = f"script-{next(self.serials)}-marker"
        self.requests[marker], self.scripts[marker] = [], steps
        return marker

    def next_reply(self, request):
        if UNKNOWN_MODEL in request.model:
            return Reply(status=404)
        markers = re.findall(r"script-\d+-marker", request.user_text)
        if not markers or not request.tools:  # a CLI's own question, such as for a title
            return Reply("Untitled")
        seen, steps = self.requests[markers[-1]], self.scripts[markers[-1]]
        seen.append(request)
        step = steps[min(len(seen), len(steps)) - 1]
        step = step(request) if callable(step) else step
        return Reply(step) if isinstance(step, str) else step
