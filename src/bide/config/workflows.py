"""A Workflow's `edges` as a graph."""

from collections.abc import Mapping
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bide import BaseAgent, Message, Model, Tool
from bide.compose import END, START, Graph, Join, Map, Passthrough
from bide.config import formats, tools
from bide.config.places import SUFFIXES, Place
from bide.config.registry import is_function

if TYPE_CHECKING:
    from bide.config.loading import Loader

_ENDS = {"START": START, "END": END}
_DEFAULT = "default"
MAX_EDGES = 20_000


def workflow_of(
    file: formats.WorkflowFile, place: Place, sub_agents: list[BaseAgent], loader: "Loader", model: Model | None
) -> BaseAgent:
    wiring = _Wiring(Graph(file.name, description=file.description), loader, model)
    for index, agent in enumerate(sub_agents):
        wiring.add(agent.name, agent, agent, place / "sub_agents" / index)
    for index, item in enumerate(file.edges):
        (wiring.edge if isinstance(item, dict) else wiring.chain)(item, place / "edges" / index)
    with (place / "edges").blamed():
        return wiring.finished().compile(max_steps=file.max_steps, max_concurrency=file.max_concurrency or None)


class _Wiring:
    def __init__(self, graph: Graph, loader: "Loader", model: Model | None) -> None:
        self._graph, self._loader, self._model = graph, loader, model
        self._origins: dict[str, object] = {}  # What each node was made from.
        self._files: dict[Path, str] = {}
        self._edges: dict[tuple[str, str], None] = {}
        self._edge_count = 0
        self._routes: dict[str, dict[str, list[str]]] = {}

    def chain(self, items: Any, place: Place) -> None:
        if not isinstance(items, list) or len(items) < 2:
            raise place.error("Expected a list of two or more nodes, such as [START, first, second].")
        sources: list[str] = []
        for index, item in enumerate(items):
            if isinstance(item, dict) and not _is_node(item):
                if not (item and sources and index == len(items) - 1):
                    raise (place / index).error("A map from route to node goes last, after the node that chooses.")
                for route, target in item.items():
                    inner = place / index / route
                    self._connect(sources, self._nodes(target, inner), inner, route)
            else:
                targets = self._nodes(item, place / index)
                self._connect(sources, targets, place / index)
                sources = targets

    def edge(self, item: Any, place: Place) -> None:
        edge = formats.Edge.read(item, place)
        ends = self._nodes(edge.from_node, place / "from_node"), self._nodes(edge.to_node, place / "to_node")
        if not edge.route:
            self._connect(*ends, place)
        for route in edge.route:
            self._connect(*ends, place, route)

    def finished(self) -> Graph:
        """Nodes that lead nowhere give the output. If there are none, a route that isn't listed ends the workflow."""
        sources = {source for source, _ in self._edges} | self._routes.keys()
        self._edges |= {(name, END): None for name in self._origins if name not in sources}
        ends = {source for source, target in self._edges if target == END}
        ends |= {source for source, routes in self._routes.items() if any(END in each for each in routes.values())}
        if not ends:
            ends = {source for source, routes in self._routes.items() if _DEFAULT not in routes}
            for source in ends:
                self._routes[source][_DEFAULT] = [END]
        end = END
        if len(ends) > 1:
            self._graph.add_node(end := "END", Passthrough(), merge=_outputs).add_edge(end, END)
        for source, target in self._edges:
            self._graph.add_edge(source, end if target == END else target)
        for source, routes in self._routes.items():
            targets = {route: [end if name == END else name for name in names] for route, names in routes.items()}
            default = targets.pop(_DEFAULT, None)
            self._graph.add_branch(source, _route_of, targets, default=default)
        return self._graph

    def add(self, name: str, node: Any, origin: object, place: Place, **options: Any) -> str:
        if name in _ENDS or self._origins.get(name, origin) is not origin:
            raise place.error(f"The node name {name!r} is taken. Give each node its own.")
        if name not in self._origins:
            self._origins[name] = origin
            with place.blamed():
                self._graph.add_node(name, node, **options)
        return name

    def _connect(self, sources: list[str], targets: list[str], place: Place, route: str | None = None) -> None:
        if END in sources or (sources and START in targets):
            raise place.error("No edge enters START or leaves END.")
        self._edge_count += len(sources) * len(targets)
        if self._edge_count > MAX_EDGES:
            raise place.error(f"The workflow has over {MAX_EDGES:,} edges.")
        for source in sources:
            if route is None:
                self._edges |= {(source, target): None for target in targets}
            else:
                key = _DEFAULT if route.lower() in (_DEFAULT, "__default__") else _as_route(route)
                self._routes.setdefault(source, {}).setdefault(key, []).extend(targets)

    def _nodes(self, item: Any, place: Place) -> list[str]:
        if not (isinstance(item, list) and item):
            return [self._node(item, place)]
        return [self._node(each, place / index) for index, each in enumerate(item)]

    def _node(self, item: Any, place: Place) -> str:
        if isinstance(item, dict) and item.keys() & {"config_path", "code"} and "agent_class" not in item:
            reference = formats.AgentReference.read(item, place)
            reference.one_of(place, "config_path", "code")
            if reference.code:
                return self._registered(reference.code, place / "code")
            return self._from_file(reference.config_path, place / "config_path")
        if isinstance(item, dict):
            return self._defined(item, place, place)
        if not isinstance(item, str):
            raise place.error("Expected a node: START, a registered name, a YAML file or a definition.")
        if item in _ENDS or item in self._origins:
            return _ENDS.get(item, str(item))
        return self._from_file(item, place) if item.lower().endswith(SUFFIXES) else self._registered(item, place)

    def _registered(self, name: str, place: Place) -> str:
        def fits(value: Any) -> bool:
            return is_function(value) or isinstance(value, Tool | BaseAgent)

        found = self._loader.registry.get(name, place, "a function, tool or agent", fits, self._origins)
        return self.add(str(name).rpartition(".")[2], found, found, place)

    def _from_file(self, written: str, place: Place) -> str:
        file = self._loader.file_named(written, place)
        if (real := file.resolve()) not in self._files:
            with self._loader.opened(file, place) as (data, inner):
                self._files[real] = self._defined(data, inner, place)
        return self._files[real]

    def _defined(self, data: Any, place: Place, named_at: Place) -> str:
        loader = self._loader
        _, file = loader.definition(data, place)
        node: Any
        if self._origins.get(file.name) is data:  # An alias of a node that is there already.
            return file.name
        if isinstance(file, formats.AgentFile):
            node = loader.agent(data, place, self._model)
            if data.get("include_contents") == "default":
                return self.add(file.name, node, data, named_at, include_history=True)
        elif isinstance(file, formats.FunctionNodeFile):
            node = loader.registry.get(file.func_code.name, place / "func_code", "a plain function", is_function)
        elif isinstance(file, formats.ToolNodeFile):
            node = tools.single_tool(file.tool_code.name, file.args, place / "tool_code", place / "args", loader)
        else:
            node = Join()
        is_map = isinstance(file, formats.WorkerFile) and file.parallel_worker
        return self.add(file.name, Map(node) if is_map else node, data, named_at)


def _is_node(item: dict[str, Any]) -> bool:
    """As against a map of routes. The rule is ADK's."""
    is_agent = "name" in item and item.keys() <= formats.LlmAgentFile.model_fields.keys()
    return is_agent or bool(item.keys() & {"agent_class", "config_path"}) or item.keys() == {"code"}


def _route_of(output: Any) -> list[str]:
    """A node's route is its output, or the `route` in that."""
    route = output.get("route") if isinstance(output, Mapping) else getattr(output, "route", output)
    return [_as_route(each) for each in (route if isinstance(route, list | tuple) else [route])]


def _as_route(value: Any) -> str:
    text = str(value.value if isinstance(value, Enum) else value.text if isinstance(value, Message) else value).strip()
    return text.lower() if text.lower() in ("true", "false") else text


def _outputs(values: list[Any]) -> Any:
    given = [value for value in values if value is not None]
    return given[0] if len(given) == 1 else given or None
