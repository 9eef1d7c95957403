"""The keys of a file. These definitions both validate it and make the JSON Schema."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic.alias_generators import to_camel, to_snake
from pydantic.json_schema import GenerateJsonSchema, models_json_schema
from pydantic_core import PydanticCustomError

from bide.config.places import ConfigError, Place, did_you_mean

_PROBLEMS = {
    "missing": "This key is required.",
    "string_type": "Expected text. If it begins with `{` or `[`, or holds `: `, put it in quotes.",
    "list_type": "Expected a list, with `- ` before each item.",
    "dict_type": "Expected keys with values.",
    "model_type": "Expected keys with values.",
}
_NOT_READ = {
    "http_options": "A file can't choose a model's headers or address. Register a model, and name it in model_code.",
    "sse_connection_params": "MCP's old SSE transport is not supported. Use streamable_http_connection_params.",
    "response_schema": "Register a type, and name it in output_schema.",
    "system_instruction": "Write it in instruction.",
}


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False, defer_build=True)
    shorthand: ClassVar[str] = ""  # The key that bare text stands for.
    takes_camel_case: ClassVar[bool] = False

    @classmethod
    def read(cls, data: Any, place: Place) -> Self:
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            raise _mistake(error, place) from None

    @model_validator(mode="before")
    @classmethod
    def _tidy(cls, data: Any) -> Any:
        """A key with nothing after it counts as left out."""
        if not isinstance(data, dict):
            return {cls.shorthand: data} if cls.shorthand and isinstance(data, str) else data
        tidy: dict[str, Any] = {}
        for written, value in data.items():
            key = to_snake(written[:100]) if cls.takes_camel_case else written
            if key in tidy:
                raise _wrong_key(written, "This key is there in both spellings. Keep one.")
            if key not in cls.model_fields and cls.model_config["extra"] == "forbid":
                advice = f" {_NOT_READ[key]}" if key in _NOT_READ else did_you_mean(key, cls.model_fields)
                raise _wrong_key(written, f"There is no such key here.{advice}")
            if value is not None:
                tidy[key] = value
        return tidy

    @classmethod
    def __get_pydantic_json_schema__(cls, core: Any, handler: Any) -> dict[str, Any]:
        made: dict[str, Any] = handler(core)
        schema = handler.resolve_ref_schema(made)
        if cls.shorthand:
            schema["type"] = ["object", "string"]
        if cls.takes_camel_case:
            schema["properties"] |= {to_camel(key): value for key, value in schema["properties"].items()}
        return made

    def one_of(self, place: Place, *keys: str) -> None:
        if len(self.model_fields_set.intersection(keys)) != 1:
            raise place.error(f"Give one of {', '.join(keys[:-1])} and {keys[-1]}.")


def _listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _wrong_key(key: str, problem: str) -> PydanticCustomError:
    return PydanticCustomError("key", "", {"key": key, "problem": problem})


def _mistake(error: ValidationError, place: Place) -> ConfigError:
    """It never shows the value, which may be a secret."""
    first = error.errors(include_input=False)[0]
    for key in first["loc"]:
        place /= key
    if first["type"] == "key":
        return (place / str(first["ctx"]["key"])).error(first["ctx"]["problem"])
    return place.error(_PROBLEMS.get(first["type"], f"{first['msg']}."))


class Name(Section):
    """Something that the application has registered."""

    shorthand = "name"
    name: str


class Made(Name):
    """Something registered or built in."""

    args: dict[str, Any] = {}
    """For a class, or a function that makes one."""


class ToolEntry(Made):
    confirm: bool = False
    """Whether a person must approve each call. False takes no approval away."""


class AgentReference(Section):
    shorthand = "config_path"
    config_path: str = ""
    """A YAML file in this file's folder, or below it."""
    code: str = ""
    """A registered agent."""


class GoogleSection(Section):
    takes_camel_case = True


class SafetySetting(GoogleSection):
    category: str
    threshold: str


class ThinkingConfig(GoogleSection):
    thinking_level: Literal["minimal", "low", "medium", "high", "MINIMAL", "LOW", "MEDIUM", "HIGH"] | None = None
    thinking_budget: int | None = None
    """Gemini only."""
    include_thoughts: bool | None = None
    """Gemini only."""


class GenerateContentConfig(GoogleSection):
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: int | None = None
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    stop_sequences: list[str] | None = None
    seed: int | None = None
    safety_settings: list[SafetySetting] = []
    thinking_config: ThinkingConfig | None = None
    presence_penalty: float | None = None
    """Gemini only."""
    frequency_penalty: float | None = None
    """Gemini only."""
    response_mime_type: str | None = None
    """Gemini only."""
    response_modalities: list[str] | None = None
    """Gemini only."""
    media_resolution: str | None = None
    """Gemini only."""


class NodeFile(Section):
    """Outputs a dict of its predecessors' outputs, if it is a JoinNode."""

    agent_class: str = "LlmAgent"
    """LlmAgent, SequentialAgent, ParallelAgent, LoopAgent, Workflow, a kind of node, or a registered class."""
    name: str
    """Unique in its tree or workflow."""
    description: str = ""
    """What it is for, as other agents' models read it."""


class AgentFile(NodeFile):
    """Runs its sub-agents: in order, or at once if it is a ParallelAgent."""

    sub_agents: list[AgentReference] = []
    before_agent_callbacks: list[Name] = []
    """Functions of (ctx, input)."""
    after_agent_callbacks: list[Name] = []
    """Functions of (ctx, input, output)."""
    middleware: list[Made] = []
    """The first is outermost."""


class CustomAgentFile(AgentFile):
    """A registered class, which gets any other keys as arguments."""

    model_config = ConfigDict(extra="allow")


class LlmAgentFile(AgentFile):
    """An agent that a model drives."""

    model: str = ""
    """Such as openai:gpt-5 or gemini-2.5-flash. The default is that of the agent above it."""
    model_code: Name | None = None
    instruction: str = ""
    """{key} and {{key}} are filled from state, and {key?} may be missing."""
    static_instruction: str = ""
    """Goes before the instruction, as it is."""
    tools: list[ToolEntry] = []
    generate_content_config: GenerateContentConfig | None = None
    input_schema: Name | None = None
    input_schema_code: Name | None = None
    output_schema: Name | None = None
    output_schema_code: Name | None = None
    output_key: Annotated[str, Field(min_length=1, max_length=256)] | None = None
    """The state key that gets its answer."""
    include_contents: Literal["default", "none"] = "default"
    """With none, it sees only the latest message."""
    disallow_transfer_to_parent: bool = False
    disallow_transfer_to_peers: bool = False
    max_turns: Annotated[int, Field(ge=1)] | None = None
    """The most model calls each time it is entered."""
    before_model_callbacks: list[Name] = []
    """Functions of (ctx, request)."""
    after_model_callbacks: list[Name] = []
    """Functions of (ctx, request, reply)."""
    before_tool_callbacks: list[Name] = []
    """Functions of (ctx, call)."""
    after_tool_callbacks: list[Name] = []
    """Functions of (ctx, call, result)."""


class LoopAgentFile(AgentFile):
    """Repeats its sub-agents until one calls exit_loop."""

    max_iterations: Annotated[int, Field(ge=0)] = 10
    """0 means no limit."""


class WorkflowFile(AgentFile):
    """A graph of functions, tools and agents."""

    edges: Annotated[list[Any], Field(min_length=1, json_schema_extra={"items": {"type": ["array", "object"]}})]
    """Lists that chain nodes from START. Each may end in a map from route to node."""
    max_concurrency: Annotated[int, Field(ge=0)] = 0
    """The most nodes that run at once. 0 means no limit."""
    max_steps: Annotated[int, Field(ge=1)] = 100
    """The most passes through a cycle."""


class Edge(Section):
    from_node: Any
    to_node: Any
    route: Annotated[list[str], BeforeValidator(_listed)] = []


class WorkerFile(NodeFile):
    parallel_worker: bool = False
    """Whether it runs on each item of a list."""
    rerun_on_resume: bool = True
    """Has no effect: a node that paused always runs again."""


class FunctionNodeFile(WorkerFile):
    """A registered function as a workflow's node."""

    func_code: Name


class ToolNodeFile(WorkerFile):
    """A tool as a workflow's node."""

    tool_code: Name
    args: dict[str, Any] = {}
    """For a class, or a function that makes the tool."""


class AgentToolReference(AgentReference):
    skip_summarization: bool = False
    """As beside `agent`. ADK for Go has it here."""


class AgentToolArgs(Section):
    agent: AgentToolReference
    skip_summarization: bool = False
    """Whether its output is the caller's answer."""


class LongRunningArgs(Section):
    func: Name


class Part(GoogleSection):
    text: str = ""
    function_call: dict[str, Any] | None = None
    function_response: dict[str, Any] | None = None


class Content(Section):
    role: str = ""
    parts: list[Part]


class Example(Section):
    input: Content
    output: Annotated[list[Content], BeforeValidator(_listed, json_schema_input_type=list[Content] | Content)]


class ExampleArgs(Section):
    examples: list[Example]


class ServerParams(Section):
    command: str
    args: list[str] = []
    env: dict[str, str] = {}
    cwd: str = "."
    """This file's folder, or one below it."""


class Connection(Section):
    timeout: Annotated[float, Field(gt=0)] | None = None
    """Seconds to connect."""


class StdioConnection(Connection):
    server_params: ServerParams


class HttpConnection(Connection):
    url: str
    headers: dict[str, str] = {}
    sse_read_timeout: Annotated[float, Field(gt=0)] | None = None
    """Seconds for a call."""


class McpArgs(Section):
    stdio_server_params: ServerParams | None = None
    stdio_connection_params: StdioConnection | None = None
    streamable_http_connection_params: HttpConnection | None = None
    tool_filter: list[str] = []
    """The only tools to offer."""
    tool_name_prefix: str = ""


FILES: dict[str, type[NodeFile]] = {
    "LlmAgent": LlmAgentFile,
    "SequentialAgent": AgentFile,
    "ParallelAgent": AgentFile,
    "LoopAgent": LoopAgentFile,
    "Workflow": WorkflowFile,
    "FunctionNode": FunctionNodeFile,
    "ToolNode": ToolNodeFile,
    "JoinNode": NodeFile,
}
TOOL_ARGS: dict[str, type[Section]] = {
    "AgentTool": AgentToolArgs,
    "LongRunningFunctionTool": LongRunningArgs,
    "ExampleTool": ExampleArgs,
    "McpToolset": McpArgs,
    "MCPToolset": McpArgs,
}


class _Untitled(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def json_schema() -> dict[str, Any]:
    """The JSON Schema of a file, for editors."""
    kinds: set[type[Section]] = {*FILES.values(), *TOOL_ARGS.values(), CustomAgentFile}
    ordered = sorted(kinds, key=lambda kind: kind.__name__)
    _, schema = models_json_schema([(kind, "validation") for kind in ordered], schema_generator=_Untitled)

    def reference(kind: type) -> dict[str, str]:
        return {"$ref": f"#/$defs/{kind.__name__}"}

    def when(key: str, value: str) -> dict[str, Any]:
        return {"type": "object", "properties": {key: {"const": value}}, "required": [key]}

    schema["$defs"]["ToolEntry"]["allOf"] = [
        {"if": when("name", name), "then": {"properties": {"args": reference(kind)}, "required": ["args"]}}
        for name, kind in TOOL_ARGS.items()
    ]
    by_class = [{"if": when("agent_class", name), "then": reference(kind)} for name, kind in FILES.items()]
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "A bide agent",
        "type": "object",
        "properties": {"agent_class": {"type": "string", "examples": list(FILES)}},
        "allOf": by_class,
        "if": {"required": ["agent_class"]},
        "then": reference(CustomAgentFile),
        "else": reference(LlmAgentFile),
        **schema,
    }
