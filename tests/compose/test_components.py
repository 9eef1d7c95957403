"""Templates, models, tools, retrievers and agents as nodes."""

import asyncio
from dataclasses import dataclass

import pytest
from pydantic import BaseModel

from bide import Agent, Approve, Context, Image, Message, Outcome, Reject, Runner, Settings, ToolCall, tool
from bide.compose import END, START, Chain, Generate, Graph, InvalidGraph, InvalidInput, Passthrough, RunTools
from bide.errors import IncompleteReply, ModelError, Rejected, ToolError, TooManyTurns, UsageError
from bide.messages import Usage
from bide.models import Failover
from bide.templates import History, PromptTemplate
from bide.testing import ScriptedModel
from tests.mock_openai import USAGE, MockOpenAI
from tests.support import answer, assert_valid, custom, requests_of, scripted

IMAGE = Image.from_bytes(b"\x89PNG\r\n\x1a\n" + b"pixels" * 5000)


class Invoice(BaseModel):
    vendor: str
    amount: int


def flow_of(*nodes, **options):
    chain = Chain("flow")
    for node in nodes:
        chain.append(node, **options)
    return chain.compile()


def said(messages):
    return [(message.role, message.text) for message in messages]


def sent(agent):
    return [said(request.messages) for request in requests_of(agent)]


def pay(vendor: str, amount: int = 1) -> str:
    """Pay a vendor."""
    return f"Paid {vendor} {amount}."


def invoice(_) -> Invoice:
    return Invoice(vendor="Acme", amount=5)


async def test_a_template_takes_a_dict_a_record_or_its_one_value_bare():
    both = PromptTemplate("{vendor}: {amount}")
    assert await flow_of(both).invoke({"vendor": "Acme", "amount": 5, "more": 1}) == [Message.user("Acme: 5")]
    assert await flow_of(invoice, both).invoke(None) == [Message.user("Acme: 5")]
    assert await flow_of(PromptTemplate("{a}{b?}")).invoke("x") == [Message.user("x")]
    assert await flow_of(PromptTemplate("On {topic?}")).invoke("tea") == [Message.user("On tea")]
    assert await flow_of(PromptTemplate("Hi")).invoke("unused") == [Message.user("Hi")]


async def test_a_template_names_the_value_that_it_lacks():
    with pytest.raises(UsageError, match="amount"):
        await flow_of(PromptTemplate("{vendor}: {amount}")).invoke({"vendor": "Acme"})
    with pytest.raises(InvalidInput, match="'prompt' lacks 'vendor'"):
        await flow_of(PromptTemplate("{vendor}")).invoke({"vnedor": "Acme"})


async def test_a_template_takes_a_history():
    earlier = [Message.user("Hi"), Message.assistant("Yes?")]
    flow = flow_of(PromptTemplate(History("chat"), "{question}"))
    assert await flow.invoke({"chat": earlier, "question": "Why?"}) == [*earlier, Message.user("Why?")]
    flow = flow_of(PromptTemplate(Message.system("Be brief."), History("chat")))
    assert (await flow.invoke(earlier))[1:] == earlier
    assert (await flow.invoke(earlier[0]))[1:] == earlier[:1]


@pytest.mark.parametrize(
    "input",
    [
        ["this", IMAGE],
        {"what": ["this", IMAGE]},
        Message.user("this", IMAGE),
        {"what": Message.assistant("this", IMAGE)},
    ],
)
async def test_a_template_keeps_media(input):
    assert await flow_of(PromptTemplate("Describe {what}")).invoke(input) == [Message.user("Describe this", IMAGE)]


@pytest.mark.parametrize(
    ("input", "messages"),
    [
        ("Hi", [Message.user("Hi")]),
        (IMAGE, [Message.user(IMAGE)]),
        (["Hi", IMAGE], [Message.user("Hi", IMAGE)]),
        (Message.assistant("Hi", IMAGE), [Message.user("Hi", IMAGE)]),
        ([Message.system("Be brief."), Message.user("Hi")], [Message.system("Be brief."), Message.user("Hi")]),
    ],
)
async def test_what_a_model_is_asked(input, messages):
    reply = await flow_of(model := ScriptedModel("Yes")).invoke(input)
    assert (reply.text, reply.author, model.requests[0].messages) == ("Yes", "model", messages)


@pytest.mark.parametrize("input", [[], {"a": 1}, None, Message.assistant(ToolCall("pay"))])
async def test_a_model_is_not_asked_nothing(input):
    with pytest.raises(InvalidInput):
        await flow_of(lambda _: input, ScriptedModel()).invoke(None)


async def test_a_model_may_be_a_string_and_its_usage_is_counted(store):
    with MockOpenAI("one", "two") as server:
        async with Runner(flow_of(server.model_string, flow_of(server.model())), store=store) as runner:
            result = await runner.run("Go")
            assert (await runner.get(result.run_id)).usage == result.usage == USAGE + USAGE
    assert server.requests[1].messages == [{"role": "user", "content": "one"}]
    assert said(result.messages) == [("user", "Go"), ("assistant", "two")]


async def test_generate_offers_tools_and_runs_none():
    model = ScriptedModel(ToolCall("pay", {"vendor": "Acme"}))
    reply = await flow_of(Generate(model, tools=[pay], settings=Settings(tool_choice="pay"))).invoke("Go")
    assert [(call.name, bool(call.id)) for call in reply.tool_calls] == [("pay", True)]
    assert ([each.name for each in model.requests[0].tools], model.requests[0].settings.tool_choice) == (["pay"], "pay")


def test_wrong_arguments_are_refused_at_once():
    for make in (
        lambda: Generate(ScriptedModel(), settings={"seed": 1}),
        lambda: Generate(ScriptedModel(), tools=tool(pay)),
        lambda: RunTools(pay),
        lambda: RunTools([pay], tool_errors="hide"),
    ):
        with pytest.raises(UsageError):
            make()
    with pytest.raises(InvalidGraph, match="include_history is for an agent"):
        flow_of(ScriptedModel(), include_history=True)


@pytest.mark.parametrize("reason", ["length", "content_filter", "refusal", "malformed_call"])
async def test_a_reply_that_is_cut_off_raises_and_a_resume_asks_again(reason, store):
    cut = Message("assistant", Message.assistant("Half").content, reason, Usage(3, 4))
    runner = Runner(flow_of(ScriptedModel(cut, "Whole"), str.upper, input_type=str), store=store)
    with pytest.raises(IncompleteReply) as raised:
        await runner.run("Go", run_id="r")
    result = await runner.resume("r")
    assert (raised.value.reason, result.output, result.usage) == (reason, "WHOLE", Usage(4, 5))


async def test_a_reply_that_the_provider_paused_is_continued():
    half = Message("assistant", Message.assistant("Searching. ").content, "pause", Usage(3, 4))
    model = ScriptedModel(*[half, "Found it."] * 2)
    reply = await (flow := flow_of(model)).invoke("Go")
    assert (reply.text, reply.finish_reason, reply.usage) == ("Searching. Found it.", "stop", Usage(5, 5))
    assert said(model.requests[1].messages) == [("user", "Go"), ("assistant", "Searching. ")]
    assert "".join([each.text async for each in flow.stream("Go")]) == reply.text
    with pytest.raises(TooManyTurns):
        await flow_of(ScriptedModel(*[half] * 100)).invoke("Go")


async def test_a_failover_stays_with_the_model_that_worked():
    down, spare = ScriptedModel(ModelError("Down")), ScriptedModel("one", "two")
    model = Failover(down, spare)
    assert (await flow_of(model, model).invoke("Go")).text == "two"
    assert len(down.requests) == 1


async def test_a_tool_takes_a_dict_a_record_or_its_one_value_bare():
    def file(invoice: Invoice) -> Invoice:
        return invoice

    def search(query: str = "everything") -> str:
        return query

    assert await flow_of(tool(pay)).invoke({"vendor": "Acme", "amount": 5}) == "Paid Acme 5."
    assert await flow_of(invoice, tool(pay)).invoke(None) == "Paid Acme 5."
    assert await flow_of(ScriptedModel("Acme"), tool(pay)).invoke("Who?") == "Paid Acme 1."
    assert await flow_of(invoice, tool(file)).invoke(None) == {"vendor": "Acme", "amount": 5}
    assert await flow_of(invoice, tool(file), tool(file)).invoke(None) == {"vendor": "Acme", "amount": 5}
    assert [await flow_of(tool(search)).invoke(input) for input in ("tea", None)] == ["tea", "everything"]


async def test_a_tool_takes_no_stray_key_unless_it_takes_nothing():
    def ping() -> str:
        return "pong"

    assert await flow_of(tool(ping)).invoke({"any": "thing"}) == "pong"
    with pytest.raises(InvalidInput, match=r"'pay'.*amuont"):
        await flow_of(tool(pay)).invoke({"vendor": "Acme", "amuont": 5})
    with pytest.raises(InvalidInput, match=r"'pay'.*amount"):
        await flow_of(tool(pay), retries=True).invoke({"vendor": "Acme", "amount": "much"})


@pytest.mark.parametrize(("decision", "output"), [(Approve(), "Paid Acme 1."), (Approve({"vendor": "B"}), "Paid B 1.")])
async def test_a_tool_asks_for_approval(decision, output, store):
    runner = Runner(flow_of(tool(pay, confirm=True)), store=store)
    paused = await runner.run("Acme")
    assert [(each.kind, each.args) for each in paused.interrupts] == [("confirm", {"vendor": "Acme", "amount": 1})]
    assert (await answer(runner, paused, decision)).output == output


async def test_a_rejected_tool_fails_the_run_and_is_not_retried(store):
    runner = Runner(flow_of(tool(pay, confirm=True), pytest.fail, retries=True), store=store)
    with pytest.raises(Rejected, match="Too dear"):
        await answer(runner, await runner.run("Acme"), Reject("Too dear"))


async def hang(text: str) -> str:
    await asyncio.Event().wait()


async def test_a_tool_that_times_out_fails_or_else_asks_what_happened(store):
    with pytest.raises(ToolError, match="timed out"):
        await flow_of(tool(hang, idempotent=True), timeout=0.01).invoke("a")
    runner = Runner(flow_of(tool(hang, timeout=0.01), str.upper), store=store)
    paused = await runner.run("a")
    assert paused.interrupts[0].kind == "unknown_outcome"
    assert (await answer(runner, paused, Outcome("done"))).output == "DONE"


@pytest.mark.parametrize("error", [ToolError("No such vendor"), KeyError("vendor")])
async def test_a_tools_error_is_raised_and_can_be_retried(error, store):
    errors = [error]

    def flaky(text: str) -> str:
        if errors:
            raise errors.pop()
        return text

    runner = Runner(flow_of(tool(flaky)), store=store)
    with pytest.raises(type(error), match="vendor"):
        await runner.run("a", run_id="r")
    assert (await runner.resume("r")).output == "a"


async def test_a_tools_media_reach_the_next_model():
    def draw(what: str):
        return [f"A {what}", IMAGE]

    await flow_of(tool(draw), model := ScriptedModel("Nice")).invoke("cat")
    [message] = model.requests[0].messages
    assert message.text.startswith("A cat") and message.media == [IMAGE]


async def test_an_agent_as_a_tool_is_a_node_and_pauses_inside(store):
    agent = scripted(ToolCall("pay", {"vendor": "Acme"}), "Done", tools=[tool(pay, confirm=True)], description="Pays.")
    runner = Runner(flow_of(str.upper, agent.as_tool()), store=store)
    assert (await answer(runner, await runner.run("pay"), Approve())).output == "Done"
    assert sent(agent)[0] == [("user", "PAY")]


async def test_a_tool_with_the_history_sees_the_conversation_around_the_graph():
    agent = scripted("Done", description="Helps.")
    await flow_of(str.upper, agent.as_tool(include_history=True)).invoke("help")
    assert sent(agent) == [[("user", "help"), ("user", "HELP")]]


async def test_run_tools_answers_every_call_in_order(store):
    def broken() -> str:
        raise KeyError("secret")

    calls = [ToolCall("pay", {"vendor": name}) for name in "AB"]
    calls += [ToolCall("pay", {}), ToolCall("pay", "{oops"), ToolCall("gone"), ToolCall("broken")]
    asker, reader = ScriptedModel(calls), ScriptedModel("Done")
    tools = [tool(pay, confirm=lambda args: args["vendor"] == "B"), broken]
    runner = Runner(flow_of(Generate(asker, tools=tools), RunTools(tools), reader), store=store)
    assert (await answer(runner, await runner.run("Go"), Reject("No"))).output.text == "Done"
    assert_valid(messages := reader.requests[0].messages)
    assert messages[0].role == "user"
    results = [result for message in messages for result in message.tool_results]
    assert [result.is_error for result in results] == [False, True, True, True, True, True]
    assert "KeyError" in results[-1].text and "secret" not in results[-1].text


async def test_run_tools_may_raise_and_passes_on_a_reply_without_calls():
    def broken() -> str:
        raise KeyError("secret")

    flow = flow_of(RunTools([broken], tool_errors="raise"))
    assert await flow.invoke(Message.assistant("Hi")) == [Message.assistant("Hi")]
    with pytest.raises(KeyError):
        await flow.invoke(Message.assistant(ToolCall("broken")))


async def test_a_model_gets_a_valid_request_whatever_calls_its_messages_hold():
    call = ToolCall("pay", {"vendor": "A"}, "call_0")
    turn = [Message.assistant(call), Message.tool(call, "Paid")]
    messages = [Message.user("Pay"), *turn, *turn, Message.assistant(ToolCall("pay")), Message.user("Well?"), turn[1]]
    with MockOpenAI("Done") as server:
        async with Runner(flow_of(server.model()), store="memory") as runner:
            assert (await runner.run(messages)).output.text == "Done"
    assert [each["role"] for each in server.requests[0].messages] == ["user", *["assistant", "tool"] * 3, "user"]


@dataclass
class Document:
    text: str
    score: float


class Index:
    def __init__(self):
        self.queries = []

    async def retrieve(self, query: str, top_k: int = 2) -> list[Document]:
        self.queries.append(query)
        return [Document(f"{query} {rank}", 1 / rank) for rank in range(1, top_k + 1)]


async def test_a_retriever_gets_text_and_its_documents_keep_their_type(store):
    chain = Chain("flow").append(ScriptedModel("tea")).append(index := Index(), pause_after=True)
    runner = Runner(chain.compile(), store=store)
    result = await answer(runner, await runner.run("What?"), Approve())
    assert (result.output, index.queries) == ([Document("tea 1", 1), Document("tea 2", 0.5)], ["tea"])


async def test_retrieved_documents_fill_a_prompt():
    chain = Chain("flow").parallel({"found": Index(), "question": Passthrough()})
    [message] = await chain.append(PromptTemplate("{found}\n{question}")).compile().invoke("tea")
    assert message.text == '[{"text":"tea 1","score":1.0},{"text":"tea 2","score":0.5}]\ntea'


async def test_an_agents_typed_output_reaches_the_next_node_also_after_a_pause(store):
    agent = scripted(ToolCall("set_model_response", {"vendor": "Acme", "amount": 5}), output_type=Invoice)
    runner = Runner(Chain("flow").append(agent).append(repr, pause_before=True).compile(), store=store)
    assert (await answer(runner, await runner.run("Read"), Approve())).output == "Invoice(vendor='Acme', amount=5)"


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (invoice, Message.user('{"vendor":"Acme","amount":5}')),
        (lambda _: {"draft": Message.assistant("Hi")}, Message.user('{"draft":"Hi"}')),
        (lambda _: Message.assistant("Hi", IMAGE), Message.user("Hi", IMAGE)),
        (lambda _: ["Hi", IMAGE], Message.user("Hi", IMAGE)),
        (lambda _: {"photo": IMAGE}, Message.user(f'{{"photo":"{IMAGE.label}"}}', IMAGE)),
        (PromptTemplate("Say {it}"), Message.user("Say Go")),
    ],
)
async def test_what_an_agent_makes_of_its_input(node, message):
    await flow_of(node, agent := scripted("Yes")).invoke("Go")
    assert requests_of(agent)[0].messages == [message]


async def test_an_agents_input_type_is_enforced():
    with pytest.raises(InvalidInput, match=r"'agent'.*amount"):
        await flow_of(lambda _: {"vendor": "Acme"}, scripted(input_type=Invoice)).invoke("Go")


async def test_a_custom_agent_gets_and_gives_its_types():
    async def double(ctx: Context, input: Invoice) -> Invoice:
        return Invoice(vendor=input.vendor, amount=input.amount * 2)

    assert await flow_of(invoice, custom(double)).invoke(None) == Invoice(vendor="Acme", amount=10)


async def test_a_transfer_stays_in_its_node_and_the_next_turn_starts_at_the_top(store):
    reply = ToolCall("set_model_response", {"vendor": "Acme", "amount": 5})
    expert = scripted(reply, name="expert", description="Knows.", output_type=Invoice)
    desk = scripted(ToolCall("transfer_to_agent", {"agent_name": "expert"}), "Hello", name="desk", sub_agents=[expert])
    runner = Runner(flow_of(str.upper, desk), store=store)
    assert (await runner.run("secret", session_id="s")).output == Invoice(vendor="Acme", amount=5)
    assert (await runner.run("hi", session_id="s")).output == "Hello"
    assert sent(expert)[0][1] == ("user", "SECRET") and "secret" not in str(sent(expert))


async def test_an_exit_ends_the_agent_and_the_graph_goes_on():
    def stop(ctx: Context) -> str:
        ctx.exit()
        return "stopped"

    assert await flow_of(scripted(ToolCall("stop"), tools=[stop]), str.upper).invoke("Go") == "STOPPED"


async def test_an_agent_sees_only_its_input_in_every_turn(store):
    agent = scripted("one", "two")
    runner = Runner(flow_of(lambda text: text.replace("1234", "****"), agent), store=store)
    await runner.run("Card 1234", session_id="s")
    result = await runner.run("Again 1234", session_id="s")
    assert sent(agent) == [[("user", "Card ****")], [("user", "Again ****")]]
    assert said(result.messages) == [("user", "Again 1234"), ("assistant", "two")]


@pytest.mark.parametrize("first", ["Pay", Message.user("Pay"), ["Pay", IMAGE]])
async def test_an_agent_with_the_history_sees_each_message_once(first, store):
    agent = scripted(ToolCall("pay", {"vendor": "A"}), "one", "two", tools=[pay])
    runner = Runner(flow_of(agent, include_history=True), store=store)
    await runner.run(first, session_id="s")
    await runner.run("Thanks", session_id="s")
    assert sent(agent)[-1] == [
        ("user", "Pay"),
        ("assistant", ""),
        ("tool", "Paid A 1."),
        ("assistant", "one"),
        ("user", "Thanks"),
    ]


async def test_an_agent_with_the_history_sees_its_own_input_and_what_the_graph_answered(store):
    agent = scripted("one", "two")
    chain = Chain("flow").append(str.upper).append(agent, include_history=True).append(str.title)
    runner = Runner(chain.compile(), store=store)
    await runner.run("a", session_id="s")
    await runner.run("b", session_id="s")
    assert sent(agent)[-1] == [
        ("user", "a"),
        ("user", "A"),
        ("assistant", "one"),
        ("user", "For context: [flow] said: One"),
        ("user", "b"),
        ("user", "B"),
    ]


async def test_agents_with_the_history_hear_each_other_once_and_not_those_without():
    writer, aside, editor = scripted("Draft", name="writer"), scripted("Aside", name="aside"), scripted("Ok")
    graph = Graph("flow").add_node("writer", writer, include_history=True).add_node("aside", aside)
    graph.add_node("editor", editor, include_history=True)
    for edge in (START, "aside"), (START, "writer"), ("writer", "editor"), ("editor", END):
        graph.add_edge(*edge)
    await graph.compile().invoke("Write")
    assert sent(editor) == [[("user", "Write"), ("user", "For context: [writer] said: Draft")]]


async def test_one_agent_may_be_two_nodes():
    agent = Agent("agent", model=ScriptedModel("one", "two"))
    assert await flow_of(agent, agent).invoke("Go") == "two"
    assert sent(agent) == [[("user", "Go")], [("user", "one")]]
