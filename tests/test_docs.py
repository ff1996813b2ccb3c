"""The manual says what the code does."""

import re
import runpy
import shlex
import subprocess
import sys
import typing
from pathlib import Path

from cli_user import ok
from repositories import Repository

from meshfleet.model.outcome import Reason
from meshfleet.model.settings import Settings
from meshfleet.model.spec import AgentSpec, FleetSpec

ROOT = Path(__file__).parent.parent
DOCS = ROOT / "docs"


def block(page, language):
    return re.search(f"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)[1]


def test_the_tool_reference_is_current():
    generated = runpy.run_path(str(DOCS / "generate_tools.py"))["reference"]()
    assert (DOCS / "tools.md").read_text() == generated, "run: python docs/generate_tools.py"


def test_every_setting_field_reason_and_event_is_documented():
    source = "".join(path.read_text() for path in (ROOT / "meshfleet").rglob("*.py"))
    events = set(re.findall(r'\.emit\(\s*"(\w+)"', source))
    assert "fleet_created" in events
    for page, names in {
        "settings.md": Settings.__struct_fields__,
        "fleets.md": {*AgentSpec.__struct_fields__, *FleetSpec.__struct_fields__, *typing.get_args(Reason)},
        "events.md": events,
    }.items():
        assert [name for name in names if f"`{name}`" not in (DOCS / page).read_text()] == []


def test_links_lead_somewhere():
    pages = [*ROOT.glob("*.md"), *DOCS.glob("*.md"), ROOT / "examples/README.md", ROOT / "perf/README.md"]
    broken = []
    for page in pages:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            target = page.parent / path if path else page
            headings = (
                re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                if anchor and target.is_file()
                else []
            )
            slugs = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            if not target.exists() or (anchor and anchor not in slugs):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def test_the_python_example_runs(mesh):
    argv = [sys.executable, "-c", block("python.md", "python")]
    done = subprocess.run(argv, env=mesh.env, cwd=mesh.project, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("hello\ncomplete\n", "")


def test_the_readmes_fleet_runs_and_merges_as_it_says(mesh):
    readme = (ROOT / "README.md").read_text()
    fleet, commands = re.search(r"```yaml\n(.*?)```\s*```sh\n(.*?)```", readme, re.DOTALL).groups()
    mesh.project = Repository(mesh.root / "repository").root
    (mesh.project / "rate-limits.yaml").write_text(fleet)
    mesh.fake_opencode(
        "name = os.environ['MESHFLEET_AGENT_NAME']\nos.remove('opencode-runs.jsonl')\n"
        "if name in ('server', 'client'): open(name + '.py', 'w').write('limited\\n')\n"
        "step(f'{name} saw {sorted(file for file in os.listdir() if file.endswith(\".py\"))}')"
    )
    ran, diff, _ = (ok(mesh, *shlex.split(line, comments=True)[1:]) for line in commands.splitlines())
    assert "reviewer saw ['client.py', 'server.py']" in ran and "+limited" in diff
    assert (mesh.project / "server.py").read_text() == (mesh.project / "client.py").read_text() == "limited\n"
