"""Any program as an agent: the prompt goes to its standard input, and its standard output is the result."""

from meshfleet.model.outcome import Fault, Usage
from meshfleet.runtimes.base import Children, Command, Launch, Reader, Runtime


class CommandReader(Reader):
    def feed(self, line: bytes) -> str:
        return line.decode(errors="replace")

    def is_working(self, children: Children) -> bool:
        return children.count > 0 or children.computing

    def verdict(self, exit_code: int, stderr: str) -> Fault | None:
        if exit_code == 0:
            return None
        return Fault("exit_code", f"Exited with code {exit_code}. {stderr[-2000:]}".strip(), retry=True)


class AnyCommand(Runtime):
    program = ""
    speaks_events = False

    def command(self, launch: Launch) -> Command:
        return Command(argv=launch.command, env=launch.env, stdin=launch.prompt)

    def reader(self, earlier: Usage) -> Reader:
        return CommandReader(earlier)
