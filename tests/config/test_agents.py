"""An agent from a file behaves like the same one in code."""

import pytest
from pydantic import BaseModel

from bide import Agent, Approve, BaseAgent, Context, Middleware, Runner, Settings, ToolCall, tool
from bide.config import ConfigError, load_agent
from bide.testing import ScriptedModel
from tests.mock_openai import Raw
from tests.mock_server import MockServer, event
from tests.support import Crash, answer, scripted


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


async def output_of(agent, input="Hi", **options):
    return (await Runner(agent, store="memory").run(input, **options)).output


async def test_the_requests_are_those_of_the_same_agent_in_code(files):
    replies = ToolCall("add", {"a": 1, "b": 2}, "c1"), ToolCall("transfer_to_agent", {"agent_name": "b"}, "c2"), "3"
    root = """
        name: a
        instruction: Help {user:name?}{who}.
        tools: [{name: add}]
        sub_agents: [{config_path: b.yaml}, {code: c}]
        generate_content_config: {temperature: 0, maxOutputTokens: 9, thinking_config: {thinking_level: LOW}}
    """
    b = "name: b\ndescription: Adds.\ninclude_contents: none\noutput_key: sum\ndisallow_transfer_to_parent: yes"
    c = scripted(name="c")
    loaded, model = files.load(root, [add, c], *replies, b=b), ScriptedModel(*replies)
    coded = Agent(
        "a",
        model=model,
        instruction="Help {user:name?}{who}.",
        tools=[add],
        settings=Settings(temperature=0, max_tokens=9, reasoning_effort="low"),
        sub_agents=[
            Agent("b", model=model, description="Adds.", include_history=False, transfer_to_parent=False),
            c,
        ],
    )
    results = [await Runner(agent, store="memory").run("Hi", state={"who": "me"}) for agent in (loaded, coded)]

    def seen(model):
        return [([m.content for m in r.messages], [t.schema for t in r.tools], r.settings) for r in model.requests]

    assert seen(files.model) == seen(model) and len(model.requests) == 3
    assert results[0].state["sum"] == results[1].output == "3"


async def test_workflow_agents_run_their_sub_agents(files):
    agent = files.load(
        "{name: a, agent_class: SequentialAgent, sub_agents: [loop.yaml, both.yaml]}",
        (),
        *("one", "two", "same", "same"),
        loop="{name: loop, agent_class: google.adk.agents.LoopAgent, max_iterations: 2, sub_agents: [x.yaml]}",
        both="{name: both, agent_class: ParallelAgent, sub_agents: [y.yaml, z.yaml]}",
        **{name: f"name: {name}\ntools: [exit_loop]" for name in "xyz"},
    )
    assert await output_of(agent) == {"y": "same", "z": "same"}


async def test_placeholders_are_filled_as_adk_fills_them(files):
    text = r"""
        name: a
        static_instruction: "{x} {{x}}"
        instruction: '{x} {{x}} { x } {{ gone? }}| ${x} \{x} {"a": {x}} {"b": 1}'
    """
    await output_of(files.load(text, (), "OK"), state={"x": "1"})
    assert files.model.requests[0].instruction == '{x} {{x}}\n\n1 1 1 | ${x} \\{x} {"a": 1} {"b": 1}'


def test_a_model_is_named_inherited_or_registered(files):
    mine = ScriptedModel()
    root = "{name: a, model: openai/gpt-5, sub_agents: [b.yaml, c.yaml, d.yaml]}"
    others = {"b": "name: b", "c": "{name: c, model_code: mine}", "d": "{name: d, model: 'openrouter:x/y'}"}
    agent = files.load(root, {"mine": mine}, **others)
    b, c, d = (each.model for each in agent.sub_agents)
    assert (agent.model.name, b, c, d.name) == ("gpt-5", agent.model, mine, "x/y")
    with pytest.raises(ConfigError, match=r"b\.yaml:1: model: This key is required"):
        load_agent("b.yaml")


async def test_geminis_own_settings_and_tools_reach_it(files, monkeypatch):
    text = """
        name: a
        model: gemini-2.5-flash
        tools: [google_search, url_context]
        generate_content_config:
          top_k: 5
          presence_penalty: 0.5
          thinking_config: {thinking_budget: 0}
          safety_settings: [{category: HARM_CATEGORY_HARASSMENT, threshold: OFF}]
    """
    reply = event({"candidates": [{"content": {"parts": [{"text": "Hi"}]}, "finishReason": "STOP"}]})
    with MockServer(Raw(reply)) as gemini:
        monkeypatch.setenv("GOOGLE_GEMINI_BASE_URL", gemini.origin)
        await output_of(files.load(text))
    body = gemini.requests[0].body
    assert body["generationConfig"] == {"topK": 5, "presencePenalty": 0.5, "thinkingConfig": {"thinkingBudget": 0}}
    assert body["tools"] == [{"googleSearch": {}}, {"urlContext": {}}]
    assert body["safetySettings"] == [{"category": "HARM_CATEGORY_HARASSMENT", "threshold": "OFF"}]


async def test_callbacks_run_in_the_order_of_their_lists(files):
    seen = []
    hooks = [f"{when}_{what}" for when in ("before", "after") for what in ("agent", "model", "tool")]
    registry = {f"{hook}{n}": lambda *_, name=f"{hook}{n}": seen.append(name) for hook in hooks for n in (1, 2)}
    text = "name: a\ntools: [add]\n" + "".join(f"{hook}_callbacks: [{hook}1, {hook}2]\n" for hook in hooks)
    await output_of(files.load(text, [registry, add], ToolCall("add", {"a": 1, "b": 2}), "3"))
    model = ["before_model", "after_model"]
    order = ["before_agent", *model, "before_tool", "after_tool", *model, "after_agent"]
    assert seen == [f"{hook}{n}" for hook in order for n in (1, 2)]


async def test_a_callback_can_skip_an_agent_and_one_of_adks_shape_is_refused(files):
    text = "name: a\nagent_class: SequentialAgent\nbefore_agent_callbacks:\n- name: closed"
    assert await output_of(files.load(text, {"closed": lambda ctx, input: "Closed."})) == "Closed."
    message = files.error(text, {"closed": lambda callback_context: None})
    assert message == "agent.yaml:4: before_agent_callbacks[0].name: 'closed' must take (ctx, input)."


async def test_registered_classes_get_their_own_keys(files):
    class Repeat(BaseAgent):
        def __init__(self, name: str, times: int):
            super().__init__(name)
            self.times = times

        async def run(self, ctx: Context, input: str) -> str:
            return input * self.times

    class Sign(Middleware):
        def __init__(self, mark: str):
            self.mark = mark

        def after_agent(self, ctx, input, output):
            return output + self.mark

    text = "name: a\nagent_class: Repeat\nmiddleware: [{name: Sign, args: {mark: 1}}]\n"
    assert await output_of(files.load(text + "times: 2", [Repeat, Sign])) == "HiHi1"
    assert "4: time: There is no such key here. Did you mean 'times'?" in files.error(text + "time: 2", [Repeat, Sign])
    assert "4: times: Input should be a valid integer" in files.error(text + "times: often", [Repeat, Sign])
    assert "missing a required argument: 'times'" in files.error(text, [Repeat, Sign])


async def test_a_star_parameter_takes_a_list_or_one_value(files):
    class Sign(Middleware):
        def __init__(self, first: str = "<", *marks: str, last: str = ">") -> None:
            self.after_agent = lambda ctx, input, output: "".join([output, first, *marks, last])

    for args, expected in [("marks: [a, 1], last: z", "Hi<a1z"), ("marks: ab, first: y", "Hiyab>"), ("", "Hi<>")]:
        text = f"name: a\nmiddleware: [{{name: Sign, args: {{{args}}}}}]"
        assert await output_of(files.load(text, [Sign], "Hi")) == expected


async def test_an_output_schema_is_a_registered_type(files):
    class Verdict(BaseModel):
        good: bool

    agent = files.load("{name: a, output_schema: {name: Verdict}}", [Verdict], '{"good": true}')
    assert await output_of(agent) == Verdict(good=True)


async def test_an_agent_tool_can_give_the_answer_and_examples_join_the_instruction(files):
    text = """
        name: a
        tools:
        - name: AgentTool
          args: {agent: {config_path: ./b.yaml}, skip_summarization: True}
        - name: ExampleTool
          args:
            examples:
            - input: {role: user, parts: [{text: "Is {x} prime?"}]}
              output: {parts: [{functionCall: {name: b, args: {n: 7}}}]}
    """
    assert await output_of(files.load(text, (), ToolCall("b", {"request": "7"}), "Yes.", b="name: b")) == "Yes."
    examples = '[user] Is {x} prime?\n[model] {"function_call": {"name": "b", "args": {"n": 7}}}'
    assert files.model.requests[0].instruction.endswith(examples)


async def test_a_long_running_tool_starts_once_and_its_result_comes_as_an_answer(files, store):
    started, crashes = [], [Crash()]

    def order(item: str) -> dict:
        started.append(item)
        return {"ticket": 7}

    def crash_once(ctx, call, result):
        if crashes:
            raise crashes.pop()

    text = """
        name: a
        tools: [{name: LongRunningFunctionTool, args: {func: order}, confirm: true}]
        after_tool_callbacks: [crash_once]
    """
    replies = ToolCall("order", {"item": "tea"}), lambda request: request.messages[-1].text
    runner = Runner(files.load(text, [order, crash_once], *replies), store=store)
    waiting = await answer(runner, await runner.run("Hi"), Approve())
    assert waiting.interrupts[0].info == {"tool": "order", "args": {"item": "tea"}, "started": {"ticket": 7}}
    with pytest.raises(Crash):
        await answer(runner, waiting, "Delivered.")
    assert ((await runner.resume(waiting.run_id)).output, started) == ("Delivered.", ["tea"])


async def test_a_file_cannot_take_an_approval_away(files):
    paid = []
    pay = tool(lambda amount=1: paid.append(amount), name="pay", confirm=True)
    for text, replies in [
        ("{name: a, tools: [{name: pay, confirm: false}]}", [ToolCall("pay")]),
        ("{name: a, agent_class: Workflow, edges: [[START, pay]]}", []),
    ]:
        result = await Runner(files.load(text, [pay], *replies), store="memory").run({})
        assert result.interrupts[0].kind == "confirm"
    assert "is not a plain function" in files.error("{name: a, after_agent_callbacks: [pay]}", [pay])
    node = "{agent_class: FunctionNode, name: n, func_code: pay}"
    assert "is not a plain function" in files.error(f"name: a\nagent_class: Workflow\nedges: [[START, {node}]]", [pay])
    for registered in pay, pay.run:
        assert "takes no args" in files.error("{name: a, tools: [{name: pay, args: {amount: 9}}]}", {"pay": registered})
    assert paid == []
