"""`template`: saved fleets."""

from pathlib import Path
from typing import Annotated

import typer

from meshfleet.cli.calls import Json, ask, call, gather
from meshfleet.cli.fleet_files import FileFormat, blaming, read_fleet_file
from meshfleet.cli.output import Part, bold, dim, err, out
from meshfleet.cli.parameters import AsJson, template_names
from meshfleet.cli.text import json_text, plural
from meshfleet.model.errors import InvalidRequest

app = typer.Typer(help="List, export, import and delete saved fleets.", no_args_is_help=True)

Name = Annotated[
    str,
    typer.Argument(
        metavar="NAME", help="A template, or one version as NAME@v2.", autocompletion=template_names
    ),
]


@app.command("list")
def list_templates(
    every_version: Annotated[bool, typer.Option("--all", help="Earlier versions too.")] = False,
    as_json: AsJson = False,
) -> None:
    """List the templates."""
    templates = gather("list_fleet_templates", "templates")["templates"]
    if not every_version:
        templates = list({template["name"]: template for template in templates}.values())
    if as_json:
        out.json({"templates": templates})
    elif templates:
        out.table(("NAME", "VERSION", "AGENTS", "VARIABLES", "DESCRIPTION"), [_row(one) for one in templates])
    else:
        err.line("No templates yet. Save one: meshfleet template import FILE")


def _row(template: Json) -> list[Part]:
    agents = "" if template.get("shortened") else str(len(template["agents"]))
    variables = ",".join(template.get("variables", ()))
    return [template["name"], f"v{template['version']}", agents, variables, dim(template["description"])]


@app.command("export")
def export_template(name: Name, as_json: AsJson = False) -> None:
    """Print a template as a JSON fleet file."""
    (template,) = ask("list_fleet_templates", name=name)["templates"]
    fleet = {
        key: value for key, value in template.items() if key not in ("version", "created_at", "variables")
    }
    out.exact(json_text({"name": template["name"], **fleet}, indent=2) + "\n")


@app.command("import")
def import_template(
    source: Annotated[str, typer.Argument(metavar="FILE", help="A fleet file, or - for standard input.")],
    name: Annotated[str | None, typer.Option(help="By default the file's `name`, else its own name.")] = None,
    description: Annotated[str | None, typer.Option(help="What it is for.")] = None,
    file_format: FileFormat = None,
    as_json: AsJson = False,
) -> None:
    """Save a fleet file as a template. Using a name again adds a version."""
    fleet = read_fleet_file(source, file_format)
    if not (name or fleet.get("name")) and source == "-":
        raise InvalidRequest("The template needs a name: pass --name.")
    fleet["name"] = name or fleet.get("name") or Path(source).stem.lower()
    fleet["description"] = description or fleet.get("description")
    defaults = fleet.pop("variables", None)
    with blaming(source):
        reply = call("save_fleet_template", **fleet)
    if as_json:
        return out.json(reply)
    saved = reply["template"]
    values = "".join(f" --var {variable}=…" for variable in saved.get("variables", ()))
    out.line("Saved ", bold(f"{saved['name']}@v{saved['version']}"), ".")
    if defaults:
        err.line(dim("A template holds no values for its variables, so the file's were left out."))
    return err.line(dim(f"Run it with: meshfleet run {saved['name']}{values}"))


@app.command("delete")
def delete_template(name: Name, as_json: AsJson = False) -> None:
    """Delete every version of a template, or the one named."""
    reply = call("delete_fleet_template", name=name)
    if as_json:
        out.json(reply)
    else:
        out.line(f"Deleted {plural(reply['versions'], 'version')} of ", bold(reply["name"]), ".")
