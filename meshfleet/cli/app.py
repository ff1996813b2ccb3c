"""The command line: which commands there are, and how an error ends one."""

import typer

app = typer.Typer(no_args_is_help=True)


@app.callback()
def meshfleet() -> None:
    """Run supervised fleets of coding agents."""


def run() -> None:
    app(prog_name="meshfleet")
