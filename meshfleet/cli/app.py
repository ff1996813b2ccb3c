"""The command line: which commands there are, and how an error ends one."""

import gc
import importlib
import os
import sys
from collections.abc import Collection
from typing import Annotated

import typer

import meshfleet
from meshfleet.cli.calls import in_commands
from meshfleet.cli.output import Styled, err, out, use_utf8
from meshfleet.cli.parameters import BROKEN, EXIT_CODES, AnyFleet
from meshfleet.model.errors import MeshError

# Under each heading of the help: a command, and where in this package it is defined.
COMMANDS = {
    "Run": {
        "run": "running.run",
        "wait": "running.wait",
        "cancel": "running.cancel",
        "resume": "running.resume",
        "follow-up": "running.follow_up",
        "template": "templates.app",
    },
    "Look": {
        "ls": "looking.ls",
        "status": "looking.status",
        "results": "results.results",
        "logs": "results.logs",
        "events": "looking.events",
        "metrics": "looking.metrics",
        "inspect": "app.inspect",
    },
    "Take the work": {"diff": "branches.diff", "merge": "branches.merge"},
    "Mail and routing": {
        "send": "mail.send",
        "inbox": "mail.inbox",
        "ack": "mail.ack",
        "route": "specialists.route",
        "agents": "specialists.agents",
    },
    "Set up and maintain": {
        "install": "install.install",
        "doctor": "doctor.doctor",
        "mcp": "app.mcp",
        "call": "upkeep.call_tool",
        "import": "upkeep.import_ledger",
        "export": "upkeep.export_ledger",
        "prune": "upkeep.prune",
        "verify": "upkeep.verify",
        "daemon": "upkeep.daemon",
    },
}

EPILOG = (
    "Exit codes: 0 done, 1 the work did not succeed, 2 bad input, 3 not found, 4 refused, "
    "5 the daemon, the store or git failed, 124 timed out, 130 Ctrl-C."
)


def _print_version(asked: bool) -> None:
    if asked:
        out.line(f"meshfleet {meshfleet.__version__}")
        raise typer.Exit


def main(
    version: Annotated[
        bool,
        typer.Option("--version", "-V", callback=_print_version, is_eager=True, help="Print the version."),
    ] = False,
) -> None:
    """Run supervised fleets of coding agents.

    Wherever a fleet or an agent goes, give its name, or four or more characters of its id.
    """


def inspect(fleet: AnyFleet = None) -> None:
    """Watch and steer fleets in a live, full-screen view."""
    from meshfleet.cli.inspector import run_inspector

    run_inspector(fleet)


def mcp() -> None:
    """Serve MCP on standard input and output, for an editor or an agent CLI."""
    from meshfleet.client.relay import Relay

    Relay().run()


def build(only: Collection[str] = ()) -> typer.Typer:
    """All commands, or `only` those named, if any is: loading all thirty would slow each one down."""
    app = typer.Typer(
        callback=main,
        epilog=EPILOG,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    every = [(heading, *command) for heading, commands in COMMANDS.items() for command in commands.items()]
    for heading, name, place in [command for command in every if command[1] in only] or every:
        module, attribute = place.split(".")
        found = getattr(importlib.import_module(f"meshfleet.cli.{module}"), attribute)
        if isinstance(found, typer.Typer):
            app.add_typer(found, name=name, rich_help_panel=heading)
        else:
            app.command(name, rich_help_panel=heading)(found)
    return app


def run() -> None:
    use_utf8()
    command = sys.argv[1:2]
    try:
        app = build(command)
        gc.freeze()  # or the exit spends its time searching the imports for garbage
        app(prog_name="meshfleet")
    except MeshError as error:
        if out.is_terminal:
            out.end_line()
        err.line(Styled("meshfleet: ", "red"), str(error) if command == ["call"] else in_commands(str(error)))
        sys.exit(EXIT_CODES.get(error.code, BROKEN))
    except OSError as error:  # such as a full disk under a redirected result
        err.line(Styled("meshfleet: ", "red"), str(error))
        os._exit(BROKEN)  # an ordinary exit would try that write again
