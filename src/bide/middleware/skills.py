"""Skills in the Agent Skills format: instructions that a model loads when it needs them."""

import json
import os
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bide import Agent, BaseAgent, Context, Image, Middleware, Model, ModelRequest, ToolError, UsageError, tool
from bide.middleware.backends import LocalBackend
from bide.middleware.filesystem import Filesystem, FromOne
from bide.middleware.textfiles import NotText, TextFile
from bide.models import resolve_model

RESOURCE_FOLDERS = ("references", "assets", "scripts")
TEXTS = {
    "instruction": "When a task fits one of these skills, first call the `skill` tool with its name, and follow it.",
    "loaded": "Skill: {name}\nFolder: {folder}\n\n{body}",
    "task": "Follow this skill, and answer with the result.\n\n{skill}\n\nThe task: {task}",
    "no_task": "Do what the skill says.",
    "unknown": "There is no skill {name!r}. The skills are: {names}.",
    "no_resource": "{path} is not under the skill's references/, assets/ or scripts/.",
}
_FRONT_MATTER = re.compile(r"(\s*---[ \t]*\n.*?)^---[ \t]*$", re.DOTALL | re.MULTILINE)
_FIELD = re.compile(r"^([\w-]+):[^\S\n]*(\S.*(?:\n+[ \t].*)*|(?:\n+[ \t].*)+)", re.MULTILINE)
_FORKED = Middleware()  # Marks a sub-agent, whose skills load inline so that forks can't nest without end.


@dataclass(frozen=True)
class Skill:
    name: str
    description: str
    body: str
    folder: Path
    context: str = ""
    agent: str = ""
    model: str = ""


class Skills(Middleware):
    """Tells the model the skills' names and descriptions, and adds `skill` and `load_skill_resource`.

    Args:
        folders: Each direct subfolder that holds a `SKILL.md` is a skill. They are read now.
        agents: Those that a skill's `agent` may name.
        models: Those that a skill's `model` may name. A file can't choose where a conversation is sent.
        images: Whether resources that are images are shown.
        texts: Replace those in `TEXTS`.
    """

    changes_output = False

    def __init__(
        self,
        *folders: str | os.PathLike[str],
        agents: Sequence[BaseAgent[Any]] = (),
        models: Mapping[str, Model | str] = {},
        images: bool = False,
        texts: Mapping[str, str] = {},
    ) -> None:
        self._agents = {agent.name: agent for agent in agents}
        self._models = {name: resolve_model(model) for name, model in models.items()}
        self._images, self._texts = images, TEXTS | dict(texts)
        self.skills: dict[str, Skill] = {}
        for path in (path for folder in folders for path in _skill_files(Path(folder).expanduser().absolute())):
            try:
                self._add(_read(path))
            except NotText as error:
                raise UsageError(f"{path}: {error}. Save it as UTF-8.") from None
            except (OSError, UsageError) as error:
                raise UsageError(f"{path}: {error}") from None
        if self.skills:
            lines = [f"- {each.name}: {' '.join(each.description.split())}" for each in self.skills.values()]
            listing = "\n".join([self._texts["instruction"], *lines])
            self.instruction = lambda ctx: listing  # As text, its braces would be placeholders.
            self.tools = [tool(self.skill, replayed=True), tool(self.load_skill_resource, idempotent=True)]

    def _add(self, skill: Skill) -> None:
        if other := self.skills.get(skill.name):
            raise UsageError(f"the skill {skill.name!r} is also in {other.folder}. Rename or remove one.")
        if skill.agent and skill.agent not in self._agents:
            raise UsageError(f"it names the agent {skill.agent!r}. Pass that in Skills(agents=[...]).")
        if skill.model and skill.model not in self._models:
            raise UsageError(f"it names the model {skill.model!r}. Pass Skills(models={{{skill.model!r}: ...}}).")
        if skill.model and skill.agent and not isinstance(self._agents[skill.agent], Agent):
            raise UsageError(f"it names a model, but the agent {skill.agent!r} has none to replace.")
        self.skills[skill.name] = skill

    async def skill(self, ctx: Context[Any], skill: str, task: str = "") -> Any:
        """Use a skill. You get its instructions or, if it runs by itself, its result.

        Args:
            skill: Its name.
            task: What it is wanted for, with all that it needs to know.
        """
        chosen = self._find(skill)
        loaded = self._texts["loaded"].format(name=chosen.name, folder=chosen.folder, body=chosen.body)
        if chosen.context and _FORKED not in ctx.agent.middleware:
            input = self._texts["task"].format(skill=loaded, task=task or self._texts["no_task"])
            with_history = chosen.context == "fork_with_context"
            return await ctx.run(self._sub_agent(chosen, ctx.agent), input, include_history=with_history)
        if chosen.model and not chosen.context:
            ctx.state[_model_key(ctx)] = chosen.model
        return loaded

    def load_skill_resource(
        self, ctx: Context[Any], skill: str, path: str, offset: FromOne = 1, limit: FromOne = 2000, column: FromOne = 1
    ) -> str | Image:
        """Read a file that a skill refers to, or list one of its folders.

        Args:
            skill: Its name.
            path: Under its references/, assets/ or scripts/.
            offset: The first line.
        """
        backend = LocalBackend(self._find(skill).folder)
        real = os.path.realpath(backend.root / path.replace("\\", "/").replace("\0", ""))
        if not any(Path(real).is_relative_to(backend.root / each) for each in RESOURCE_FOLDERS):
            raise ToolError(self._texts["no_resource"].format(path=path))
        files, path = Filesystem(backend, images=self._images), os.path.relpath(real, backend.root)
        return files.ls(ctx, path) if os.path.isdir(real) else files.read_file(ctx, path, offset, limit, column)

    def before_model(self, ctx: Context[Any], request: ModelRequest) -> ModelRequest | None:
        model = self._models.get(ctx.state.get(_model_key(ctx), ""))
        return request.replace(model=model) if model else None

    def _find(self, name: str) -> Skill:
        if name not in self.skills:
            raise ToolError(self._texts["unknown"].format(name=name, names=", ".join(self.skills)))
        return self.skills[name]

    def _sub_agent(self, skill: Skill, caller: BaseAgent[Any]) -> BaseAgent[Any]:
        if not isinstance(agent := self._agents.get(skill.agent, caller), Agent):
            return agent
        changes: dict[str, Any] = {"middleware": [*agent.middleware, _FORKED], "input_type": None}
        if skill.model:
            changes["model"] = self._models[skill.model]
        if not skill.agent:  # It has the caller's instruction, tools and guards, but not its place in the team.
            changes |= {"name": "skill", "sub_agents": (), "hand_over_to": None, "output_type": str, "output_key": None}
            changes["include_history"] = True
        return agent.copy(**changes)


def _model_key(ctx: Context[Any]) -> str:
    return f"temp:skill_model:{ctx.agent.name}"


def _skill_files(folder: Path) -> Iterator[Path]:
    if not folder.is_dir():
        raise UsageError(f"{str(folder)!r} is no folder of skills. Check the path.")
    if (folder / "SKILL.md").exists():
        raise UsageError(f"{str(folder)!r} is one skill. Pass the folder that holds it.")
    for each in sorted(folder.iterdir()):
        if each.is_dir() and not each.name.startswith("."):
            yield from (path for path in each.iterdir() if path.name.lower() == "skill.md")


def _read(path: Path) -> Skill:
    text = TextFile(path.read_bytes()).text
    if not (front := _FRONT_MATTER.match(text)):
        raise UsageError("it must begin with `name:` and `description:` between two lines of ---.")
    fields = _fields(front[1])
    name, folder = (unicodedata.normalize("NFKC", each) for each in (fields["name"], path.parent.name))
    if not (len(name) <= 64 and name == name.lower() and all(map(str.isalnum, name.split("-")))):
        raise UsageError(f"name must be 1 to 64 lowercase letters, digits and single inner hyphens, not {name!r}.")
    if name != folder:
        raise UsageError(f"name is {name!r}, but its folder is {folder!r}. Make them the same.")
    if not 1 <= (length := len(fields["description"])) <= 1024:
        raise UsageError(f"description must have 1 to 1024 characters, not {length}.")
    if fields["context"] not in ("", "fork", "fork_with_context"):
        raise UsageError(f"context must be fork or fork_with_context, not {fields['context']!r}.")
    if fields["agent"] and not fields["context"]:
        raise UsageError("agent needs `context: fork` or `context: fork_with_context`.")
    fields |= {"name": name, "model": "" if fields["model"] == "inherit" else fields["model"]}
    return Skill(body=text[front.end() :].strip("\n"), folder=path.parent, **fields)


def _fields(front: str) -> dict[str, str]:
    """Values stay text, so `name: 007` and `description: no` mean what they say."""
    try:
        import yaml
    except ImportError:
        raise UsageError("skills need the extra `yaml`: pip install 'bide[yaml]'.") from None

    def as_meant(field: re.Match[str]) -> str:
        """People write prose without quotes, where YAML refuses `: ` and drops all that follows ` #`."""
        key, value = field.groups()
        line = f"{key}: {value}" if field[0][len(key) + 1].isspace() else field[0]  # It may be a no-break space.
        if key != "description" or value.lstrip().startswith(tuple("\"'|>")):
            try:
                yaml.compose(line, yaml.BaseLoader)
                return line
            except yaml.YAMLError:
                pass
        prose = " ".join(each for each in map(str.strip, value.split("\n")) if each and not each.startswith("# "))
        return f"{key}: {json.dumps(prose, ensure_ascii=False)}" + "\n" * value.count("\n")

    try:
        root = yaml.compose(_FIELD.sub(as_meant, front), yaml.BaseLoader)
    except yaml.reader.ReaderError as error:
        raise UsageError(f"the front matter has the control character U+{error.character:04X}. Remove it.") from None
    except yaml.MarkedYAMLError as error:
        mark = error.context_mark or error.problem_mark
        place = f"line {mark.line + 1}" if mark else "the front matter"
        raise UsageError(f"{place} is not valid YAML ({error.problem}). Write `key: value`.") from None
    if not isinstance(root, yaml.MappingNode):
        raise UsageError("the front matter must be lines of `key: value`, each with an ASCII colon and a space.")
    fields: dict[str, str] = {}
    known = ("name", "description", "context", "agent", "model")
    for key, value in root.value:
        if key.value in known:
            if key.value in fields or not isinstance(value, yaml.ScalarNode):
                raise UsageError(f"line {key.start_mark.line + 1}: {key.value} must be given once, as text.")
            fields[key.value] = value.value.strip()
    if missing := [key for key in known[:2] if key not in fields]:
        raise UsageError(f"the front matter has no `{missing[0]}:`.")
    return dict.fromkeys(known, "") | fields
