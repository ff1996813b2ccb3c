import json
import os
import re
import subprocess

import pytest
from real_clis import require, set_up_user, write
from scripted_model import ScriptedModel

from meshfleet.fleets.personas import find_personas
from meshfleet.model.errors import InvalidRequest, NotFound


def persona(path, header="description: d", body="Be careful."):
    return write(path, f"---\n{header}\n---\n{body}\n")


@pytest.fixture
def project(tmp_path):
    (tmp_path / "repo" / ".git").mkdir(parents=True)
    (tmp_path / "repo" / "sub").mkdir()
    return tmp_path / "repo"


def find(project, **env):
    return find_personas(str(project / "sub"), {"HOME": str(project.parent / "home"), **env})


def names(catalog, owner):
    return {name for runtime, name in catalog.found if runtime == owner}


def scatter(project):
    """A persona in each place, and some where the CLIs do not look."""
    top, home = project.parent, project.parent / "home"
    for path in ["agent/one", "agents/team/two", "modes/three"]:
        persona(project / ".opencode" / f"{path}.md")
    persona(project / ".opencode/agents/file.md", "name: Other Name\ndescription: Use: always")
    persona(project / ".opencode/agents/off.md", "disable: true")
    write(project / "sub/.opencode/agents/plain.md", "No front matter.")
    persona(top / ".opencode/agents/outside.md")
    persona(home / ".config/opencode/agents/user.md")
    persona(home / ".opencode/agents/dot.md")
    persona(top / "extra/agents/extra.md")
    write(project / "prompt.txt", "From a file.")
    config = '{"agent": {"json": {"prompt": "{file:./prompt.txt}"}, "plan": {"disable": true},}} // end'
    write(project / "opencode.jsonc", config)
    for name, folder in {"a": project, "b": project / "sub", "c": home, "outside": top}.items():
        persona(folder / ".claude/agents/deep/file.md", f"name: {name}\ndescription: Use: always")
    plugin = home / ".claude/plugins/cache/market/kit/1.0.0"
    write(plugin / ".claude-plugin/plugin.json", {"name": "kit", "version": "1.0.0"})
    persona(plugin / "agents/deep/file.md", "name: d\ndescription: d")
    installs = {"kit@market": [{"scope": "user", "installPath": str(plugin), "version": "1.0.0"}]}
    write(home / ".claude/plugins/installed_plugins.json", {"version": 2, "plugins": installs})
    return {
        "OPENCODE_CONFIG_DIR": str(top / "extra"),
        "OPENCODE_CONFIG": str(write(top / "custom.json", {"agent": {"custom": {}}})),
        "OPENCODE_CONFIG_CONTENT": json.dumps({"agent": {"inline": {}}}),
    }


def test_every_place_is_searched(project):
    env = scatter(project)
    write(project / ".claude/settings.local.json", {"enabledPlugins": {"kit@market": True}})
    catalog = find(project, **env)
    assert names(catalog, "opencode") == {
        *("build", "general", "explore", "one", "team/two", "three", "Other Name", "plain"),
        *("user", "dot", "extra", "json", "custom", "inline"),
    }
    assert {"a", "b", "c", "kit:deep:d", "Explore"} <= names(catalog, "claude")
    assert "outside" not in names(catalog, "claude")
    assert catalog.get("json", "codex").instructions == "From a file."
    assert not catalog.problems


def test_the_users_folders_can_move(project, tmp_path):
    persona(tmp_path / "xdg/opencode/agents/x.md")
    persona(tmp_path / "cc/agents/y.md")
    catalog = find(project, XDG_CONFIG_HOME=str(tmp_path / "xdg"), CLAUDE_CONFIG_DIR=str(tmp_path / "cc"))
    assert [found.name for found in catalog.usable("gemini")] == ["x", "y"]


@pytest.mark.parametrize(
    ("header", "description"),
    [
        ("description: |\n  One.\n\n  name: two\ntools: Read", "One.\n\nname: two"),
        ("description: >-\n  One\n  two.", "One two."),
        ("description: Use when: it breaks\n  badly\nmodel: x", "Use when: it breaks badly"),
        ('description: "Quoted: \\"yes\\""', 'Quoted: "yes"'),
        ("description: [Beta] reviews", "[Beta] reviews"),
        ("description: 42\ntools: *", "42"),
    ],
)
@pytest.mark.parametrize("saved", [{}, {"encoding": "utf-8-sig", "newline": "\r\n"}])
def test_files_as_people_write_them(project, header, description, saved):
    path = persona(project / ".claude/agents/file.md", f"name: real\n{header}", "Above\n---\nname: below")
    path.write_text(path.read_text(), **saved)
    found = find(project).get("file", "claude")
    assert (found.name, found.description, found.instructions) == (
        "real",
        description,
        "Above\n---\nname: below",
    )


def test_an_unreadable_file_is_named_and_hides_no_other(project):
    folder = persona(project / ".claude/agents/good.md").parent
    (folder / "binary.md").write_bytes(b"\xff\xfe-")
    write(folder / "open.md", "---\nname: open\n")
    write(folder / "README.md", "About these.")
    (folder / "dangling.md").symlink_to("nowhere")
    (folder / "loop").symlink_to(folder)
    os.mkfifo(folder / "pipe.md")
    write(project / "opencode.json", "{")
    catalog = find(project)
    unreadable = {os.path.basename(path) for path in catalog.problems}
    assert unreadable == {"binary.md", "open.md", "dangling.md", "pipe.md", "opencode.json"}
    assert catalog.get("good", "claude").instructions == "Be careful."
    with pytest.raises(InvalidRequest, match=r"open\.md: Its front matter has no closing"):
        catalog.get("open", "claude")


def test_choosing_by_name(project):
    persona(project.parent / "home/.claude/agents/critic.md", body="user")
    persona(project / ".claude/agents/critic.md", body="project")
    for path in ["critic", "a/twin", "b/twin"]:
        persona(project / f".opencode/agents/{path}.md", body="opencode")
    catalog = find(project)
    assert [catalog.get("critic", cli).instructions for cli in ("claude", "opencode")] == [
        "project",
        "opencode",
    ]
    with pytest.raises(NotFound, match="Did you mean `critic`"):
        catalog.get("critik", "claude")
    with pytest.raises(InvalidRequest, match="any of: a/twin, b/twin"):
        catalog.get("twin", "opencode")
    with pytest.raises(InvalidRequest, match="only on runtime `opencode`"):
        catalog.get("plan", "codex")


@pytest.mark.real_cli
def test_the_real_clis_see_the_same_personas(project):
    require("opencode", "claude")
    subprocess.run(["git", "init", "-q", project], check=True)
    hook = "export const P = async () => ({config: async (c) => { c.agent.plugged = {mode: 'all'} }})"
    with ScriptedModel() as model:
        env = set_up_user(project.parent / "home", model.url) | scatter(project)
        write(project / ".opencode/plugins/p.js", hook)
        catalog = find(project, **env)
        listed = catalog._ask_opencode()
        argv = ["claude", "-p", "--agent=absent"]
        claude = subprocess.run(
            argv, cwd=project / "sub", env=env, input="hi", text=True, capture_output=True
        )
    assert listed.keys() - {"title", "summary", "compaction"} == names(catalog, "opencode") | {"plugged"}
    assert set(re.search("Available agents: (.*)", claude.stderr)[1].split(", ")) == names(catalog, "claude")
