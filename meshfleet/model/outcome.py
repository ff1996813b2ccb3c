"""What a run came to, and what it cost."""

from typing import Literal

import msgspec

Reason = Literal[
    # Judged from what the CLI said.
    "exit_code",
    "auth",
    "unknown_model",
    "provider_error",
    "permission_denied",
    "cut_off",
    "wrong_persona",
    "no_answer",
    "bad_config",
    "mesh_unavailable",
    "session_lost",
    # Judged by the supervisor.
    "spawn_failed",
    "timeout",
    "watchdog",
    "output_limit",
    "storage",
    "killed",
    "lost",
    "cancelled",
    "group_restart",
    "dependency",
    "worktree",
    "max_launches",
    "max_wall_ms",
    "max_cost_usd",
    "max_tokens",
]


class Fault(msgspec.Struct, frozen=True, omit_defaults=True):
    """Why a run did not complete: `reason` for programs, and `error`, which says what to do."""

    reason: Reason
    error: str
    retry: bool = False


class Usage(msgspec.Struct, frozen=True, omit_defaults=True):
    """Tokens and cost as a CLI reported them. A cost of None is unknown, which is not zero."""

    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0  # read from the provider's cache; not part of `input_tokens`
    cost_usd: float | None = None

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens + self.cached_tokens

    def __add__(self, other: "Usage") -> "Usage":
        return self._combine(other, 1)

    def __sub__(self, other: "Usage") -> "Usage":
        return self._combine(other, -1)

    def _combine(self, other: "Usage", sign: int) -> "Usage":
        unknown = self.cost_usd is None and other.cost_usd is None
        return Usage(
            self.input_tokens + sign * other.input_tokens,
            self.output_tokens + sign * other.output_tokens,
            self.cached_tokens + sign * other.cached_tokens,
            None if unknown else round((self.cost_usd or 0) + sign * (other.cost_usd or 0), 9),
        )


NO_USAGE = Usage()  # a default is left out of JSON only where it is the very same object
