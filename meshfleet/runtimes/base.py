"""What every runtime provides: a command to run, and a reader for what it prints. No I/O."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from meshfleet.model.outcome import Fault, Usage
from meshfleet.model.persona import Persona
from meshfleet.model.spec import Access

SERVER_NAME = "meshfleet"


@dataclass(frozen=True, kw_only=True)
class Launch:
    """One run of one agent."""

    prompt: str
    title: str
    cwd: str  # the same for every run of the agent
    env: Mapping[str, str]  # the spawning client's, with `server_env` already in it
    folder: Path  # private, and the same for every run of the agent
    server: Sequence[str]  # argv of this MCP server
    server_env: Mapping[str, str]  # what binds that server to the agent; no secrets
    model: str | None = None
    persona: Persona | None = None
    access: Access | None = None
    session_id: str | None = None  # the conversation to continue
    command: Sequence[str] = ()
    readable: Sequence[str] = ()  # folders outside `cwd` that hold files which the prompt names
    found: Mapping[Path, bytes] = field(default_factory=dict)  # those of `Runtime.consults` that exist


@dataclass(frozen=True, kw_only=True)
class Command:
    argv: Sequence[str]
    env: Mapping[str, str]
    stdin: str
    files: Mapping[Path, str] = field(default_factory=dict)  # to write first, under `Launch.folder`


@dataclass(frozen=True)
class Children:
    """The processes below an agent that has been silent."""

    count: int
    in_other_groups: int  # outside the process group of the CLI itself
    computing: bool  # the CLI and these used processor time since the last heartbeat


class Reader(ABC):
    """Follows the standard output of one run. It is fed from the start again after a daemon restart."""

    def __init__(self, earlier: Usage) -> None:
        self.earlier = earlier  # the conversation's usage before this run, for CLIs that report totals
        self.usage = Usage()  # of this run alone, so far
        self.session_id: str | None = None
        self.model: str | None = None
        self.refused: list[str] = []  # tools that the CLI would not let the model use
        self.finished = False  # the final result has come, so a process that lingers may be reaped
        self.hopeless: Fault | None = None  # the run cannot succeed, so stop it now

    @abstractmethod
    def feed(self, line: bytes) -> str:
        """Take one line, and return what it adds to the agent's output. Never raises."""

    @abstractmethod
    def is_working(self, children: Children) -> bool:
        """Whether a silent agent is waiting for one of its tools, and so is healthy."""

    @abstractmethod
    def verdict(self, exit_code: int, stderr: str) -> Fault | None:
        """Judge the ended run; None is success. A run that was reaped after `finished` has code 0.

        It may add to `refused`.
        """


class Runtime(ABC):
    program: str  # what must be on PATH
    speaks_events = True  # otherwise its standard output is the output, and the reader is not fed
    warm_up: Sequence[str] = ()  # run once, alone, before the first agent of a user

    def consults(self, cwd: str, env: Mapping[str, str]) -> Sequence[Path]:
        """The user's files whose contents `command` needs."""
        return ()

    @abstractmethod
    def command(self, launch: Launch) -> Command:
        """Raises InvalidRequest where the launch cannot be expressed."""

    @abstractmethod
    def reader(self, earlier: Usage) -> Reader: ...
