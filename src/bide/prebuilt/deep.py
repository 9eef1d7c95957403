"""An agent for long tasks: it keeps a to-do list, delegates, and works with files and a shell."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

from msgspec.structs import replace
from typing_extensions import TypedDict

from bide import Agent, BaseAgent, Context, Message, Middleware, Model, Settings, Tool, ToolError, Toolset, UsageError
from bide.messages import as_texts
from bide.middleware import Backend, Filesystem, Shell

GENERAL_PURPOSE = "general-purpose"
# How the agent works. Its other options are about its input, its output and its place in a tree.
_INHERITED = (
    "settings",
    "max_turns",
    "on_max_turns",
    "max_corrections",
    "parallel_tools",
    "tool_errors",
    "max_result_chars",
)


class Todo(TypedDict):
    content: str
    activeForm: str
    status: Literal["pending", "in_progress", "completed"]


@dataclass(frozen=True, kw_only=True)
class DeepPrompts:
    instruction: str = (
        "Work on the request until it is done. Find things out with your tools instead of guessing, check your work, "
        "and change nothing that you weren't asked to. End with a short answer that says what you found or did, and "
        "what is still open."
    )
    write_todos: str = (
        "Replace your to-do list with this whole list. Use it for work of three or more steps, and update it as you "
        "start and finish each. `content` says what to do ('Run the tests'), and `activeForm` what is going on "
        "meanwhile ('Running the tests'). Mark an item completed only when it is really done."
    )
    todos_written: str = "The to-do list is saved."
    task: str = (
        "Give a self-contained piece of work to a sub-agent, and get its answer. It sees only `description`, so say "
        "all that it needs and what to report. The user doesn't see its answer. Several calls in one reply run at "
        "once. `subagent_type` is one of:"
    )
    general_purpose: str = "Has your tools. For research or other work of many steps whose details you don't need."


class DeepAgent(Agent[Any]):
    """An `Agent` with the tools `write_todos` and `task`. It takes all of `Agent`'s options too.

    Args:
        instruction: Replaces the default.
        task_agents: Those that `task` can run. In contrast, `sub_agents` are transferred to.
        general_purpose: Whether `task` can also run an agent like this one, without `task`.
        task: Whether it has that tool.
        write_todos: Whether it has that tool. The list is in state, under `todos:<name>`.
        backend: Gives it the file tools.
        shell: Gives it `execute`.
    """

    def __init__(
        self,
        name: str,
        *,
        model: Model | str,
        instruction: str | Callable[[Context[Any]], Any] | None = None,
        tools: Sequence[Tool | Toolset | Callable[..., Any]] = (),
        middleware: Sequence[Middleware] = (),
        task_agents: Sequence[BaseAgent] = (),
        general_purpose: bool = True,
        task: bool = True,
        write_todos: bool = True,
        backend: Backend | None = None,
        shell: Shell | None = None,
        prompts: DeepPrompts = DeepPrompts(),
        **options: Any,
    ) -> None:
        self._given = {key: value for key, value in locals().items() if key not in ("self", "options", "__class__")}
        self._given |= options
        if not all(isinstance(each, Sequence) for each in (tools, middleware, task_agents)):
            raise UsageError(f"The tools, middleware and task_agents of {name!r} must be lists.")
        if not ((backend is None or hasattr(backend, "walk")) and isinstance(shell, Shell | None)):
            raise UsageError(f"{name!r} takes a backend such as LocalBackend('.'), and a shell such as Shell('.').")
        if task_agents and not task:
            raise UsageError(f"{name!r} has task_agents, but task=False leaves it no way to run them.")
        self._added = [*([] if backend is None else [Filesystem(backend)]), *([shell] if shell else [])]
        middleware = [*middleware, *self._added]
        instruction = prompts.instruction if instruction is None else instruction
        tools, agents = [*tools, *([_WriteTodos(prompts)] if write_todos else [])], list(task_agents)
        if task and general_purpose:
            inherited = {key: options[key] for key in _INHERITED if key in options}
            if isinstance(settings := inherited.get("settings"), Settings) and settings.tool_choice == _Task.name:
                inherited["settings"] = replace(settings, tool_choice=None)
            general = Agent(
                GENERAL_PURPOSE,
                model=model,
                instruction=instruction,
                description=prompts.general_purpose,
                tools=tools,
                middleware=middleware,
                **inherited,
            )
            agents.append(general)
        tools = [*tools, *([_Task(agents, prompts)] if agents else [])]
        super().__init__(name, model=model, instruction=instruction, tools=tools, middleware=middleware, **options)

    def copy(self, **changes: Any) -> Self:
        """It is made anew, so that the general-purpose agent changes with it."""
        other = super().copy()
        given = self._given | changes
        # A caller may pass on this agent's own `middleware` and `tools`, with what it added itself.
        for key in "middleware", "tools":
            if isinstance(given[key], Sequence):
                given[key] = [e for e in given[key] if not (e in self._added or isinstance(e, _WriteTodos | _Task))]
        DeepAgent.__init__(other, **given)
        return other


class _WriteTodos(Tool):
    name, replayed = "write_todos", True

    def __init__(self, prompts: DeepPrompts) -> None:
        self.description, self._written = prompts.write_todos, prompts.todos_written

    async def run(self, todos: list[Todo], ctx: Context[Any]) -> str:
        ctx.state[ctx.conversation_key("todos")] = todos  # So that no sub-agent replaces its parent's list.
        return self._written


class _Task(Tool):
    name, replayed = "task", True

    def __init__(self, agents: Sequence[BaseAgent], prompts: DeepPrompts) -> None:
        self.agents, self._named = agents, dict[str, BaseAgent]()
        for agent in agents:
            if not (isinstance(agent, BaseAgent) and agent.description):
                raise UsageError(f"{agent!r:.100} must be an agent with a description: that is how a model chooses it.")
            if agent.name in self._named:
                raise UsageError(f"Two task agents are named {agent.name!r}. Rename one, or set general_purpose=False.")
            self._named[agent.name] = agent
        self.description = "\n".join([prompts.task, *(f"- {agent.name}: {agent.description}" for agent in agents)])
        fields = {"subagent_type": {"type": "string", "enum": list(self._named)}, "description": {"type": "string"}}
        self.schema = {"type": "object", "properties": fields, "required": list(fields)}

    async def run(self, subagent_type: str, description: str, ctx: Context[Any]) -> Any:
        try:
            answering = ctx.run(self._named[subagent_type], description)
        except UsageError as error:  # The description doesn't fit its input type.
            raise ToolError(str(error)) from None
        answer = await answering
        return [answer.text, *answer.media] if isinstance(answer, Message) and answer.media else as_texts(answer)
