"""Made-up work, and ways to read it back, that all commands share."""

import random
import time
from collections.abc import Callable, Iterator
from typing import Any

Call = Callable[..., Any]

ROLES = ["api-designer", "data-engineer", "reviewer", "release-manager", "tester", "ui-developer", "writer"]
SKILLS = [
    *("android", "angular", "ansible", "aws", "caching", "cmake", "elasticsearch", "fastapi", "grpc", "helm"),
    *("java", "linux", "mongodb", "mysql", "nginx", "pandas", "playwright", "python", "rabbitmq", "rails"),
    *("sqlite", "svelte", "tailwind", "tls", "typescript", "webpack"),
]


def capability(chance: random.Random, agent_id: str, fleet_id: str) -> dict[str, Any]:
    role, skills = chance.choice(ROLES), chance.sample(SKILLS, 4)
    return {"agent_id": agent_id, "fleet_id": fleet_id, "role": role, "skills": skills}


def task(chance: random.Random) -> str:
    return "Find out why the {} job is slow since we moved from {} to {}".format(*chance.sample(SKILLS, 3))


def commands(count: int, *argv: str) -> list[dict[str, object]]:
    return [{"role": f"worker-{index}", "prompt": "go", "command": argv} for index in range(count)]


def finish(call: Call, fleet_id: str) -> Any:
    while not (reply := call("wait_fleet", fleet_id=fleet_id))["done"]:
        pass
    return reply


def follow(call: Call, operation: str, items: str, **arguments: object) -> Iterator[Any]:
    """Every item of an operation that pages with `cursor` and `more`."""
    while True:
        reply = call(operation, **arguments)
        yield from reply[items]
        if not reply.get("more"):
            return
        arguments["cursor"] = reply["cursor"]


def eventually(condition: Callable[[], object], seconds: float) -> bool:
    give_up = time.monotonic() + seconds
    while not (met := bool(condition())) and time.monotonic() < give_up:
        time.sleep(0.02)
    return met
