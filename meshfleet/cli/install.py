"""`meshfleet install`: register the MCP server with an agent CLI."""

import os
import shutil
from enum import StrEnum
from typing import Annotated

import typer

from meshfleet.cli.output import err, out
from meshfleet.cli.parameters import UNSUCCESSFUL, AsJson
from meshfleet.model.errors import MeshError, Refused


class ClientName(StrEnum):
    opencode = "opencode"
    claude = "claude"
    codex = "codex"
    gemini = "gemini"


def install(
    name: Annotated[ClientName, typer.Argument(metavar="CLIENT", show_default=False)],
    only_print: Annotated[
        bool, typer.Option("--print", help="Print the snippet, and change nothing.")
    ] = False,
    force: Annotated[bool, typer.Option("--force", help="Replace a different `meshfleet` entry.")] = False,
    as_json: AsJson = False,
) -> None:
    """Register Meshfleet's MCP server with an agent CLI, for your user."""
    from meshfleet.cli.clients import CLIENTS, is_same, this_server
    from meshfleet.runtimes.config import users_environment

    env, client = users_environment(os.environ), CLIENTS[name]
    server, status, error = this_server(env), "printed", None
    try:
        if not only_print:
            if not shutil.which(name):
                raise Refused(f"{name} is not on PATH. `npm install -g {client.package}` installs it.")
            if is_same(found := client.registered(env), server):
                status = "unchanged"
            elif found and not force:
                raise Refused(f"{name} has a different `meshfleet` entry. --force replaces it.")
            else:
                client.register(server, env)
                status = "installed"
    except (MeshError, OSError) as cause:
        status, error = "failed", str(cause)

    paths, snippet = client.paths(env), client.snippet(server)
    path = next((path for path in reversed(paths) if path.exists()), paths[-1])
    if as_json:
        out.json({"client": name, "status": status, "file": str(path), "snippet": snippet, "error": error})
    elif status == "installed":
        out.line(f"Registered Meshfleet in {path}. Restart {name} to get its tools.")
    elif status == "unchanged":
        out.line(f"Meshfleet is already registered in {path}.")
    else:
        err.line(f"{error}\nTo register it by hand, add" if error else "Add", f" this to {path}:\n")
        out.line(snippet)
    if error:
        raise typer.Exit(UNSUCCESSFUL)
