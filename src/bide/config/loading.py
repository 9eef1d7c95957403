"""From a file to an agent."""

import inspect
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from bide import Agent, BaseAgent, LoopAgent, Middleware, Model, ParallelAgent, SequentialAgent, Settings, Tool, Toolset
from bide.config import formats, tools
from bide.config.models import named_model, settings_of
from bide.config.permissions import Permissions
from bide.config.places import SUFFIXES, Place
from bide.config.reading import MAX_DEPTH, Reader
from bide.config.registry import Registered, Registry, is_function, is_model, make, makes
from bide.models import resolve_model

_KEY = r"(?:user:|app:|temp:)?[^\W\d]\w*\??"
_PLACEHOLDER = re.compile(rf"(?<![${{])(\\?)\{{(\{{)? *({_KEY}) *\}}(?(2)\}})")
_HOOKS = [f"{when}_{subject}" for when in ("before", "after") for subject in ("agent", "model", "tool")]


def load_agent(
    path: str | os.PathLike[str],
    registry: Registered = (),
    *,
    model: Model | str | None = None,
    allow: Iterable[str] = (),
) -> BaseAgent:
    """The agent that a YAML file defines, with the files that it names. Loading imports and starts nothing.

    Args:
        path: The file.
        registry: What the files may name: a dict by name, a module, or a list of those and of functions, tools,
            agents and classes.
        model: For agents that name none, and have none above them.
        allow: The MCP commands that the files may start, the URLs that they may reach, and as `env:NAME` the
            environment variables that they may use.
    """
    loader, file = Loader(Registry(registry), Permissions(allow)), Path(path)
    with loader.opened(file, Place(file, {})) as (data, place):
        agent = loader.agent(data, place, None if model is None else resolve_model(model))
    loader.permissions.check()
    return agent


class Loader:
    """`model`, in its methods, is what an agent gets that names none."""

    def __init__(self, registry: Registry, permissions: Permissions) -> None:
        self.registry, self.permissions, self._reader = registry, permissions, Reader()
        self._open: dict[Path, Path] = {}
        self._depth = 0

    @contextmanager
    def opened(self, file: Path, named_at: Place) -> Iterator[tuple[Any, Place]]:
        if not os.path.isfile(file):
            raise named_at.error(f"There is no file {file!s:.300}.")
        if (real := file.resolve()) in self._open:
            cycle = [*list(self._open.values())[list(self._open).index(real) :], file]
            raise named_at.error(f"The files refer to each other in a cycle: {' → '.join(map(str, cycle))}.")
        self._open[real] = file
        yield self._reader.read(file)
        del self._open[real]

    def built_in_name(self, name: str) -> str:
        """What it is called if it is built in. A name of the application's comes first."""
        return "" if name in self.registry else name.rpartition(".")[2] if name.startswith("google.adk.") else name

    def file_named(self, written: str, place: Place) -> Path:
        if not written.lower().endswith(SUFFIXES):
            raise place.error(f"{written!r:.200} is not a .yaml or .yml file.")
        return place.path_to(written)

    def referenced(self, reference: formats.AgentReference, place: Place, model: Model | None) -> BaseAgent:
        reference.one_of(place, "config_path", "code")
        if "code" in reference.model_fields_set:
            found: BaseAgent = self.registry.get(
                reference.code, place / "code", "an agent", lambda value: isinstance(value, BaseAgent)
            )
            return found
        place /= "config_path"
        with self.opened(self.file_named(reference.config_path, place), place) as (data, inner):
            return self.agent(data, inner, model)

    def definition(self, data: Any, place: Place) -> tuple[Any, formats.NodeFile]:
        """Its class, by name if that is built in, and its keys."""
        name = (isinstance(data, dict) and data.get("agent_class")) or "LlmAgent"
        if not isinstance(name, str):
            raise (place / "agent_class").error("Expected the name of a class.")
        if (built_in := self.built_in_name(name)) in formats.FILES:
            return built_in, formats.FILES[built_in].read(data, place)
        kind = self.registry.get(
            name, place / "agent_class", "an agent class", lambda value: makes(value, BaseAgent), list(formats.FILES)
        )
        return kind, (_CustomLlmAgentFile if makes(kind, Agent) else formats.CustomAgentFile).read(data, place)

    def agent(self, data: Any, place: Place, model: Model | None) -> BaseAgent:
        kind, file = self.definition(data, place)
        if not isinstance(file, formats.AgentFile):
            raise (place / "agent_class").error(f"A {kind} can only be a node in the edges of a Workflow.")
        if (depth := self._depth) == MAX_DEPTH:
            raise place.error(f"Agents are nested more than {MAX_DEPTH} deep here.")
        self._depth += 1
        if isinstance(file, formats.LlmAgentFile):
            model = self._model(file, place) or model
        children = [self.referenced(each, place / "sub_agents" / i, model) for i, each in enumerate(file.sub_agents)]
        middleware = self._middleware(file, place)
        for key, sub_agents in ("name", []), ("sub_agents", children):  # So that a bad name gets its own line.
            with (place / key).blamed():
                BaseAgent(file.name, sub_agents=sub_agents)
        agent = self._make(kind, file, place, children, model)
        self._depth = depth
        return agent.copy(middleware=[*middleware, *agent.middleware]) if middleware else agent

    def _make(
        self, kind: Any, file: formats.AgentFile, place: Place, children: list[BaseAgent], model: Model | None
    ) -> BaseAgent:
        if isinstance(file, formats.WorkflowFile):
            from bide.config.workflows import workflow_of

            return workflow_of(file, place, children, self, model)
        options = {"name": file.name, "description": file.description, "sub_agents": children}
        if isinstance(file, formats.LoopAgentFile):
            return LoopAgent(file.name, children, file.max_iterations or None, description=file.description)
        if kind in ("SequentialAgent", "ParallelAgent"):
            workflow = SequentialAgent if kind == "SequentialAgent" else ParallelAgent
            return workflow(file.name, children, description=file.description)
        if isinstance(file, formats.LlmAgentFile):
            options |= self._llm_options(file, place, model)
        given = {key: value for key, value in options.items() if value not in (None, "", []) or key == "name"}
        made: BaseAgent = make(Agent if kind == "LlmAgent" else kind, file.model_extra or {}, place, **given)
        return made

    def _model(self, file: formats.LlmAgentFile, place: Place) -> Model | None:
        if file.model_code:
            file.one_of(place / "model_code", "model", "model_code")
            found: Model = self.registry.get(file.model_code.name, place / "model_code", "a model", is_model)
            return found
        return named_model(file.model, place / "model", self.permissions) if file.model else None

    def _llm_options(self, file: formats.LlmAgentFile, place: Place, model: Model | None) -> dict[str, Any]:
        if model is None:
            raise (place / "model").error(
                "This key is required, such as `model: openai:gpt-5`, unless load_agent is given a model, "
                "or the command line BIDE_MODEL."
            )
        pieces = [
            piece
            for i, each in enumerate(file.tools)
            for piece in tools.pieces_of(each, place / "tools" / i, self, model)
        ]
        names = Counter(each.name for each in pieces if isinstance(each, Tool))
        if twice := [name for name, count in names.items() if count > 1]:
            raise (place / "tools").error(f"Two tools are named {twice[0]!r}. Keep one.")
        middleware = [each for each in pieces if isinstance(each, Middleware)]
        settings = None
        if file.generate_content_config:
            settings = settings_of(file.generate_content_config, model, place / "generate_content_config")
        if served := [tool for each in pieces if isinstance(each, Settings) for tool in each.server_tools or ()]:
            settings = Settings(server_tools=served) | settings
        instruction: Any = _instruction(file.instruction)
        if static := file.static_instruction:
            middleware.insert(0, Middleware(instruction=instruction))
            instruction = lambda ctx: static  # noqa: E731
        return {
            "model": model,
            "instruction": instruction,
            "tools": [each for each in pieces if isinstance(each, Tool | Toolset)],
            "middleware": middleware,
            "settings": settings,
            "input_type": self._type(file, "input_schema", place),
            "output_type": self._type(file, "output_schema", place),
            "output_key": file.output_key,
            "max_turns": file.max_turns,
            # None leaves an argument out, so that a subclass needn't take it.
            "include_history": False if file.include_contents == "none" else None,
            "transfer_to_parent": False if file.disallow_transfer_to_parent else None,
            "transfer_to_peers": False if file.disallow_transfer_to_peers else None,
        }

    def _type(self, file: formats.LlmAgentFile, key: str, place: Place) -> Any:
        for spelling in file.model_fields_set & {key, f"{key}_code"}:
            file.one_of(place / key, key, f"{key}_code")
            return self.registry.get(getattr(file, spelling).name, place / spelling, "a type", _is_type)
        return None

    def _middleware(self, file: formats.AgentFile, place: Place) -> list[Middleware]:
        middleware = []
        for index, entry in enumerate(file.middleware):
            inner = place / "middleware" / index
            found = self.registry.get(
                entry.name, inner / "name", "middleware", lambda it: isinstance(it, Middleware) or makes(it, Middleware)
            )
            if isinstance(found, Middleware) and entry.args:
                raise (inner / "args").error(f"{entry.name!r} is already made, so it takes no args.")
            middleware.append(found if isinstance(found, Middleware) else make(found, entry.args, inner / "args"))
        for hook in _HOOKS:
            key = f"{hook}_callbacks"
            layers = [self._callback(hook, each.name, place / key / i) for i, each in enumerate(getattr(file, key, ()))]
            # The innermost layer sees an output first.
            middleware += layers if hook.startswith("before") else layers[::-1]
        return middleware

    def _callback(self, hook: str, name: str, place: Place) -> Middleware:
        function = self.registry.get(name, place / "name", "a plain function", is_function)
        _, *parameters = inspect.signature(getattr(Middleware, hook)).parameters
        try:
            inspect.signature(function).bind(*parameters)
        except TypeError:
            raise (place / "name").error(f"{name!r} must take ({', '.join(parameters)}).") from None
        return Middleware(**{hook: function})


class _CustomLlmAgentFile(formats.LlmAgentFile):
    model_config = formats.CustomAgentFile.model_config


def _is_type(value: Any) -> bool:
    return isinstance(value, type) or hasattr(value, "__origin__")


def _instruction(text: str) -> str:
    """ADK fills `{{key}}` and `{ key }` too, and leaves `\\{key}` as it is."""
    return _PLACEHOLDER.sub(lambda match: f"\\{{{match[0][1:]}}}" if match[1] else f"{{{match[3]}}}", text)
