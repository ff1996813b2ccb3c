"""What a client and the daemon agree on before either speaks MCP or calls an operation.

A client sends one line of JSON: `protocol` ("mcp" or "operations"), `build`, `pid`, `cwd`, `env`,
`umask` and `token`. The daemon answers with one line: `{}` to go on, `{"error", "code"}` to refuse, or
nothing at all when it is leaving, and then the client starts another.
"""

import json
import os
import re

import meshfleet

# Several times the largest prompt that any model takes, and small enough to decode without a stall.
MAX_LINE_BYTES = 32 * 2**20
TOO_LONG = f"The request is over {MAX_LINE_BYTES // 2**20} MiB. Put large text in a file and pass its path."

# Under the shortest call timeout among MCP clients, which is 60 s.
LONGEST_WAIT_MS = 50_000


def build() -> list[int]:
    """Orders installations, so that an upgraded client replaces the daemon and never the reverse."""
    return [*map(int, meshfleet.__version__.split(".")), os.stat(meshfleet.__file__).st_mtime_ns]


def error_line(request_id: object, code: int, text: str) -> bytes:
    """A JSON-RPC error, for a request that never reached the MCP server or never heard back from it."""
    return json.dumps({"jsonrpc": "2.0", "id": request_id, "error": {"code": code, "message": text}}).encode()


def request_id_in(line: bytes) -> object:
    """The id of a request that cannot be parsed. Clients put it either before the parameters or last."""
    value = rb'"id"\s*:\s*(-?\d{1,18}|"[\w.:-]{0,100}")'
    head = line[:300].partition(b'"params"')[0]
    found = re.search(value, head) or re.search(value + rb"\s*}\s*$", line[-300:])
    return json.loads(found[1]) if found else None
