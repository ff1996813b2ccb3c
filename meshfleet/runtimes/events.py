"""What the readers of all agent CLIs share: a JSON event on each line, and one way to judge a run."""

import json
import re
from abc import abstractmethod
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import convert
from msgspec.structs import replace

from meshfleet.model.outcome import Fault, Reason, Usage
from meshfleet.runtimes.base import Children, Reader

Event = dict[str, Any]

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_DUMP = re.compile(r"\n--- | cause=")  # starts a stack, or a whole configuration with its keys
_DETAIL_CHARS = 1500
_ADVICE: dict[Reason, str] = {
    "auth": "The provider refused {cli}'s credentials. Log in with {cli}, or set a valid API key.",
    "unknown_model": "{cli} or its provider does not know the model. Correct `model`, or leave it out.",
    "bad_config": "{cli} refused its configuration. Run it by hand in the agent's directory, and fix that.",
    "wrong_persona": "{cli} did not run as the persona. Choose one from list_agents.",
    "session_lost": "{cli} no longer has the conversation. The next attempt starts a new one.",
    "mesh_unavailable": "{cli} could not start Meshfleet's MCP server. Run `meshfleet doctor`.",
    "provider_error": "{cli} got an error from its provider. Check your quota, and resume later.",
    "permission_denied": "{cli} was refused a tool and gave no answer. Raise `access`, or allow it in {cli}.",
    "cut_off": "{cli} stopped before its answer was whole. Follow up to go on, or split the task.",
    "no_answer": "{cli} ended with no answer and used no tool. Reword the prompt, or try another model.",
    "exit_code": "{cli} failed.",
}
_LASTING: set[Reason] = {"auth", "unknown_model", "bad_config", "wrong_persona"}
_STATUS_REASONS: dict[int | None, Reason] = {401: "auth", 403: "auth", 404: "unknown_model"}
_PROVIDER_SIGNS: dict[Reason, str] = {
    "auth": r"(status|error|code)\W+40[13]\b|API key not valid|Missing environment variable|sign in again",
    "unknown_model": r"(status|error|code)\W+404\b|model.{0,200}(not found|not supported|does not exist)"
    r"|entity was not found",
}


def reason_for(status: int | None) -> Reason:
    """What a provider's HTTP status means for a run."""
    return _STATUS_REASONS.get(status, "provider_error")


def reported(fresh: Any, output: Any, cached: Any, cost: Any = None) -> Usage:
    """Usage from the figures in an event. Raises ValueError if one is no number."""
    figures = {"input_tokens": fresh, "output_tokens": output, "cached_tokens": cached, "cost_usd": cost}
    return convert(figures, Usage)


def _event_in(line: bytes) -> Any:
    try:
        return msgspec.json.decode(line)
    except (msgspec.DecodeError, UnicodeError):
        # JavaScript may print half a surrogate pair, which nothing could store.
        event = json.loads(line.decode(errors="replace"))
        return json.loads(json.dumps(event, ensure_ascii=False).encode(errors="replace"))


class EventReader(Reader):
    cli: str  # as its users call it
    signs: tuple[tuple[Reason, str], ...]  # patterns in the standard error of a run that failed

    def __init__(self, earlier: Usage) -> None:
        super().__init__(earlier)
        self.failure: Fault | None = None  # what the events say went wrong
        self.tools_running: set[str] = set()
        self.worked = False  # a tool ran
        self.answered = False  # the model said something after the last refusal
        self._gap = ""  # what goes before the next paragraph

    @abstractmethod
    def take(self, event: Event) -> str:
        """Note one event, and return what it adds to the output. May raise if its shape is strange."""

    def feed(self, line: bytes) -> str:
        with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return self.take(_event_in(line))
        return ""

    def say(self, text: str, *, continues: bool = False) -> str:
        """Output for the assistant's text, as a new paragraph unless it `continues` the last."""
        if not continues and not text.strip():
            return ""
        self.answered = self.answered or bool(text.strip())
        output = text if continues else self._gap + text
        self._gap = "\n\n"
        return output

    def refuse(self, tool: str) -> None:
        self.answered = False
        if tool not in self.refused:
            self.refused.append(convert(tool, str))

    def fault(self, reason: Reason, detail: str = "") -> Fault:
        detail = _COLOUR.sub("", detail).strip()[-_DETAIL_CHARS:]
        advice = _ADVICE[reason].format(cli=self.cli)
        return Fault(reason, f"{advice} {detail}".strip(), retry=reason not in _LASTING)

    def provider_fault(self, message: str) -> Fault:
        """For a CLI that gives the provider's error as text alone."""
        reasons = (reason for reason, sign in _PROVIDER_SIGNS.items() if re.search(sign, message, re.I))
        return self.fault(next(reasons, "provider_error"), message)

    def since_earlier(self, total: Usage) -> Usage:
        """This run's part of a conversation's total. A total that fell has started again from nothing."""
        part = total - self.earlier
        return total if min(part.input_tokens, part.output_tokens, part.cached_tokens) < 0 else part

    def is_working(self, children: Children) -> bool:
        return bool(self.tools_running)

    def verdict(self, exit_code: int, stderr: str) -> Fault | None:
        if self.hopeless:
            return self.hopeless
        if exit_code != 0:
            return self._crash(exit_code, stderr)
        fault = self.failure or self._shortfall()
        return fault and replace(fault, retry=False)  # its side effects are done, and must not be redone

    def _crash(self, exit_code: int, stderr: str) -> Fault:
        if self.failure and not self.failure.retry:
            return self.failure
        # Once the model has worked, the set-up is sound, and stderr may quote anything.
        if not (self.worked or self.answered):
            for reason, pattern in self.signs:
                if sign := re.search(pattern, stderr):
                    start = stderr.rfind("\n", 0, sign.start()) + 1
                    return self.fault(reason, _DUMP.split(stderr[start : start + _DETAIL_CHARS])[0])
        return self.failure or self.fault("exit_code", f"Exit code {exit_code}. {stderr[-1400:]}")

    def _shortfall(self) -> Fault | None:
        if self.refused and not self.answered:
            return self.fault("permission_denied", f"Refused: {', '.join(self.refused)}.")
        if not self.finished:
            return self.fault("cut_off")
        if not (self.answered or self.worked):
            return self.fault("no_answer")
        return None
