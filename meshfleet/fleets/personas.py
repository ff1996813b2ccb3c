"""Find the personas of OpenCode and Claude Code as those CLIs would. This blocks: call it in a thread."""

import os
import re
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, Literal

from msgspec.structs import replace

from meshfleet.model.errors import InvalidRequest, NotFound
from meshfleet.model.parsing import suggestion
from meshfleet.model.persona import Persona
from meshfleet.runtimes.config import Config, merged, parse_jsonc, users_environment

Owner = Literal["opencode", "claude"]

LARGEST_FILE = 2**20
ASK_TIMEOUT_S = 30
BUILT_IN: dict[Owner, dict[str, str]] = {
    "opencode": {"build": "primary", "plan": "primary", "general": "subagent", "explore": "subagent"},
    "claude": dict.fromkeys(["claude", "general-purpose", "Explore", "Plan", "statusline-setup"], "all"),
}

_CONFIG_NAMES = ("opencode.json", "opencode.jsonc")
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*$", re.DOTALL | re.MULTILINE)
_FIELD = re.compile(r"^(name|description|mode|disable)[ \t]*:(.*(?:\n(?![\w-]+[ \t]*:|#).*)*)", re.MULTILINE)


@dataclass
class Catalog:
    """What one client can see. Of two definitions of a name, the one that is read later wins."""

    cwd: Path
    env: Mapping[str, str]
    problems: dict[str, str] = field(default_factory=dict)  # why a file could not be read, by path
    has_plugins: bool = False  # OpenCode's are programs, so only OpenCode knows what they define
    found: dict[tuple[Owner, str], Persona] = field(default_factory=dict)

    def usable(self, runtime: str) -> list[Persona]:
        """Those that can run on `runtime`. Its own come first, and hide others of the same name."""
        usable = {persona.name: persona for persona in self.found.values() if persona.runtime == runtime}
        for persona in self.found.values():
            if persona.instructions:
                usable.setdefault(persona.name, persona)
        return list(usable.values())

    def get(self, name: str, runtime: str) -> Persona:
        """By its name, or else by its file's name or the last part of a nested one, if that is unique."""
        usable = self.usable(runtime)
        if exact := [persona for persona in usable if persona.name == name]:
            return exact[0]
        alike = [persona for persona in usable if name in (filename(persona), _last_part(persona.name))]
        alike = [persona for persona in alike if persona.runtime == runtime] or alike
        if len(alike) == 1:
            return alike[0]
        if alike:
            raise InvalidRequest(f"Persona `{name}` could be any of: {', '.join(p.name for p in alike)}.")
        if runtime == "opencode" and self.has_plugins and (mode := self._ask_opencode().get(name)):
            return Persona(name=name, runtime="opencode", description="From a plugin.", mode=mode)
        for path, problem in self.problems.items():
            if Path(path).stem == name:
                raise InvalidRequest(f"Persona `{name}` cannot be read from {path}: {problem}")
        for owner, known in self.found:
            if known == name:
                raise InvalidRequest(f"Persona `{name}` runs only on runtime `{owner}`, not on `{runtime}`.")
        hint = suggestion(name, [persona.name for persona in usable])
        raise NotFound(f"Persona `{name}` not found from {self.cwd}; see list_agents. {hint:.400}")

    def _ask_opencode(self) -> dict[str, str]:
        argv, env = ["opencode", "agent", "list"], {**self.env, "PWD": str(self.cwd)}
        with TemporaryFile("w+", errors="replace") as output:  # a plugin's child could hold a pipe open
            try:
                quiet = subprocess.DEVNULL
                subprocess.run(
                    argv,
                    cwd=self.cwd,
                    env=env,
                    stdin=quiet,
                    stdout=output,
                    stderr=quiet,
                    timeout=ASK_TIMEOUT_S,
                )
            except (OSError, subprocess.TimeoutExpired) as error:
                raise InvalidRequest(f"OpenCode could not list its plugins' personas: {error}") from None
            output.seek(0)
            return dict(re.findall(r"^(\S.*) \((primary|subagent|all)\)$", output.read(), re.MULTILINE))

    @contextmanager
    def reading(self, source: Path | str) -> Iterator[None]:
        """One bad file is noted, and hides nothing else."""
        try:
            yield
        except OSError as error:
            self.problems[str(source)] = str(error)
        except UnicodeError:
            self.problems[str(source)] = "It is not UTF-8 text."
        except InvalidRequest as error:
            self.problems[str(source)] = str(error)

    def config(self, path: Path) -> Config:
        with self.reading(path):
            if path.exists():
                return parse_jsonc(_text(path), "It")
        return {}

    def markdown(self, folder: Path) -> list[Path]:
        """Every `*.md` below `folder`. Links are followed, as collections are often linked in."""

        def note(error: OSError) -> None:
            if not isinstance(error, FileNotFoundError | NotADirectoryError):
                self.problems[error.filename] = str(error)

        paths, seen = [], set()
        for parent, folders, files in os.walk(folder, onerror=note, followlinks=True):
            if (real := os.path.realpath(parent)) in seen:
                folders.clear()
                continue
            seen.add(real)
            folders[:] = sorted(name for name in folders if name not in (".git", "node_modules"))
            paths += [Path(parent, name) for name in sorted(files) if name.endswith(".md")]
        return paths


def find_personas(cwd: str, env: Mapping[str, str]) -> Catalog:
    catalog = Catalog(Path(cwd), users_environment(env))
    for owner, modes in BUILT_IN.items():
        for name, mode in modes.items():
            catalog.found[owner, name] = Persona(name=name, runtime=owner, mode=mode)
    project = []  # from `cwd` up to the repository's root
    for folder in (catalog.cwd, *catalog.cwd.parents):
        project.append(folder)
        if os.path.exists(folder / ".git"):
            break
    home = Path(env.get("HOME") or Path.home())
    _find_opencode(catalog, home, project)
    _find_claude(catalog, home, project)
    return catalog


def filename(persona: Persona) -> str:
    return Path(persona.path).stem if persona.path else persona.name


def _last_part(name: str) -> str:
    return re.split("[/:]", name)[-1]


def _find_opencode(catalog: Catalog, home: Path, project: list[Path]) -> None:
    env = catalog.env
    if env.get("OPENCODE_DISABLE_PROJECT_CONFIG", "").lower() in ("1", "true"):
        project = []
    users = Path(env.get("XDG_CONFIG_HOME") or home / ".config", "opencode")
    files = [users / name for name in ("config.json", *_CONFIG_NAMES)]
    files += [catalog.cwd / path for path in [env.get("OPENCODE_CONFIG")] if path]
    files += [folder / name for folder in reversed(project) for name in _CONFIG_NAMES]
    # OpenCode reads these outwards, so an outer folder's persona wins over an inner one's.
    folders = [users, *(folder / ".opencode" for folder in (*project, home))]
    folders += [catalog.cwd / path for path in [env.get("OPENCODE_CONFIG_DIR")] if path]

    for path in files:
        _configure(catalog, catalog.config(path), path)
    for folder in dict.fromkeys(folders):
        for name in _CONFIG_NAMES if folder != users else ():
            _configure(catalog, catalog.config(folder / name), folder / name)
        catalog.has_plugins |= any(os.path.isdir(folder / name) for name in ("plugin", "plugins"))
        for kind in ("agent", "agents", "mode", "modes"):
            for path in catalog.markdown(folder / kind):
                with catalog.reading(path):
                    header, body = _read_markdown(path)
                    fields = {"prompt": body, "mode": "primary" if "mode" in kind else "", **(header or {})}
                    name = fields.get("name") or str(path.relative_to(folder / kind).with_suffix(""))
                    _define(catalog, name, fields, str(path))
    variable = "OPENCODE_CONFIG_CONTENT"
    with catalog.reading(variable):
        _configure(catalog, parse_jsonc(env.get(variable, ""), "It"), catalog.cwd / variable)


def _configure(catalog: Catalog, config: Config, source: Path) -> None:
    def include(reference: re.Match[str]) -> str:
        return _text(source.parent / re.sub("^~(?=/)", lambda _: catalog.env.get("HOME", "~"), reference[1]))

    catalog.has_plugins |= bool(config.get("plugin"))
    for section, mode in ("mode", "primary"), ("agent", ""):
        for name in _table(config, section):
            with catalog.reading(source):
                fields = {"mode": mode, **_table(config[section], name)}
                fields["prompt"] = re.sub(r"\{file:([^}]+)\}", include, str(fields.get("prompt") or ""))
                _define(catalog, name, fields, None)


def _define(catalog: Catalog, name: str, fields: Mapping[str, Any], path: str | None) -> None:
    """OpenCode lays each definition over the earlier ones, field by field."""
    persona = catalog.found.pop(("opencode", name), Persona(name=name, runtime="opencode"))
    if str(fields.get("disable")).lower() != "true":
        catalog.found["opencode", name] = replace(
            persona,
            description=str(fields.get("description") or persona.description),
            instructions=str(fields.get("prompt") or persona.instructions).strip(),
            mode=str(fields.get("mode") or persona.mode),
            path=path or persona.path,
        )


def _find_claude(catalog: Catalog, home: Path, project: list[Path]) -> None:
    users = catalog.cwd / (catalog.env.get("CLAUDE_CONFIG_DIR") or home / ".claude")
    folders = [users, *(folder / ".claude" for folder in reversed(project) if folder != home)]
    sources = [*_claude_plugins(catalog, folders), *(("", folder) for folder in folders)]
    for plugin, folder in sources:
        for path in catalog.markdown(folder / "agents"):
            with catalog.reading(path):
                header, body = _read_markdown(path)
                if header is None:
                    if path.stem.upper() == "README":
                        continue
                    raise InvalidRequest("It does not start with front matter between two `---` lines.")
                name = header.get("name") or path.stem
                if plugin:
                    name = ":".join([plugin, *path.relative_to(folder / "agents").parent.parts, name])
                about = header.get("description", "")
                catalog.found["claude", name] = Persona(
                    name=name, runtime="claude", description=about, instructions=body, path=str(path)
                )


def _claude_plugins(catalog: Catalog, folders: list[Path]) -> Iterator[tuple[str, Path]]:
    settings: Config = {}
    for path in (folder / name for folder in folders for name in ("settings.json", "settings.local.json")):
        settings = merged(settings, catalog.config(path))
    installed = _table(catalog.config(folders[0] / "plugins" / "installed_plugins.json"), "plugins")
    for plugin, enabled in _table(settings, "enabledPlugins").items():
        match installed.get(plugin):
            case [*_, {"installPath": str(folder)}] if enabled:
                yield plugin.partition("@")[0], Path(folder)


def _table(config: Config, key: str) -> Config:
    value = config.get(key)
    return value if isinstance(value, dict) else {}


def _text(path: Path) -> str:
    if path.stat().st_size > LARGEST_FILE or not path.is_file():
        raise InvalidRequest(f"{path.name} is not a regular file of at most 1 MiB.")
    return path.read_text(encoding="utf-8-sig")


def _read_markdown(path: Path) -> tuple[dict[str, str] | None, str]:
    """The fields that we need from the front matter, if there is any, and the body."""
    text = _text(path)
    if header := _FRONT_MATTER.match(text):
        fields = {key: _scalar(key, value) for key, value in _FIELD.findall(header[1])}
        return fields, text[header.end() :].strip()
    if re.match(r"\s*---", text):
        raise InvalidRequest("Its front matter has no closing `---` line.")
    return None, text.strip()


@lru_cache(maxsize=4096)  # YAML is most of the cost of a search
def _scalar(key: str, source: str) -> str:
    """Each field is parsed alone, since many descriptions are prose that YAML refuses and the CLIs accept."""
    import yaml

    try:
        value = yaml.load(f"{key}: {source}", yaml.BaseLoader)[key]
    except (yaml.YAMLError, RecursionError):
        value = None
    if isinstance(value, str):
        return value.strip()
    if key != "description":
        raise InvalidRequest(f"The `{key}` in its front matter is not valid YAML text.")
    return " ".join(source.split())
