import pytest

from bide import (
    Context,
    LoopAgent,
    ParallelAgent,
    Runner,
    SequentialAgent,
    ToolCall,
    TooManyTransfers,
    UsageError,
    tool,
)
from bide.messages import Reasoning
from bide.tools import exit
from tests.support import custom, events_of, requests_of, results_seen, scripted
from tests.teams import Bank, asked, exit_with, pay, resume, run, said, seen, transfer


def targets(agent):
    tools = {spec.name: spec for spec in requests_of(agent)[0].tools}
    return sorted(tools["transfer_to_agent"].schema["properties"]["agent_name"]["enum"]) if tools else []


def desk(*replies, to):
    return scripted(*replies, name="desk", sub_agents=to)


async def test_the_target_goes_on_with_the_conversation_and_the_sender_is_done():
    billing = scripted("It is 49.", name="billing", description="Knows invoices.")
    root = desk(["One moment.", transfer("billing")], to=[billing, scripted(name="support")])
    async with Runner(root, store="memory") as runner:
        events = await events_of(handle := runner.run("How much?"))
        result = await handle

    assert (result.output, asked(root)) == ("It is 49.", [1])
    assert "billing: Knows invoices." in requests_of(root)[0].instruction
    assert seen(billing)[0] == "How much?" and said("desk", "One moment.") in seen(billing)[1]
    assert [(event.agent, event.target) for event in events if event.type == "transfer"] == [("desk", "billing")]
    assert [event.path for event in events if event.type == "message"] == [("desk",), ("desk", "billing")]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ["child", "desk", "peer"]),
        ({"transfer_to_parent": False}, ["child", "peer"]),
        ({"transfer_to_peers": False}, ["child", "desk"]),
    ],
)
async def test_the_targets_are_the_children_the_parent_and_the_peers(options, expected):
    child = scripted(name="child", sub_agents=[scripted(name="grandchild")])
    middle = scripted("Hi.", name="middle", sub_agents=[child], **options)
    await run(desk(transfer("middle"), to=[middle, scripted(name="peer")]))
    assert targets(middle) == expected


@pytest.mark.parametrize("kind", [SequentialAgent, ParallelAgent, lambda name, agents: LoopAgent(name, agents, 1)])
async def test_a_child_of_a_workflow_can_transfer_only_to_its_own_children(kind):
    boss, alone = scripted("a", name="boss", sub_agents=[scripted(name="child")]), scripted("b", name="alone")
    await run(desk(transfer("flow"), to=[kind("flow", [boss, alone])]))
    assert (targets(boss), targets(alone), requests_of(alone)[0].instruction) == (["child"], [], "")


@pytest.mark.parametrize("name", ["nobody", "desk", "grandchild"])
async def test_a_name_outside_the_targets_is_an_error_result_that_lists_them(name):
    billing = scripted(name="billing", sub_agents=[scripted(name="grandchild")])
    root = desk(transfer(name), "I'll answer myself.", to=[billing, scripted(name="support")])
    assert (await run(root)).output == "I'll answer myself."
    [result] = requests_of(root)[1].messages[-1].tool_results
    assert result.is_error and "billing" in result.text and "support" in result.text


async def test_a_transfer_waits_for_the_approval_beside_it(store):
    bank, billing = Bank(), scripted("Booked.", name="billing")
    root = scripted([transfer("billing"), pay()], tools=[bank.pay], sub_agents=[billing])
    paused = await run(root, store)
    assert asked(billing) == [0]

    assert (await resume(root, store, paused, True)).output == "Booked."
    assert bank.paid == [5] and "paid 5" in seen(billing)[-1]


@pytest.mark.parametrize("parallel_tools", [True, False])
async def test_of_two_transfers_in_one_reply_one_happens_and_the_history_says_which(parallel_tools):
    a, b = scripted(transfer("agent"), name="a"), scripted(name="b")
    root = scripted([transfer("a"), transfer("b")], "Back.", sub_agents=[a, b], parallel_tools=parallel_tools)
    assert (await run(root)).output == "Back."
    assert asked(a, b) == [1, 0]
    assert [r.is_error for message in requests_of(root)[1].messages for r in message.tool_results] == [False, True]


async def test_the_history_claims_no_transfer_that_a_tools_own_transfer_overrode():
    def escalate(ctx: Context) -> str:
        ctx.transfer("a")
        return "Escalated."

    a, b = scripted("From a.", name="a"), scripted("From b.", name="b")
    result = await run(scripted([ToolCall("escalate"), transfer("b")], tools=[escalate], sub_agents=[a, b]))
    claims_b = any(r.name == "transfer_to_agent" and not r.is_error for m in result.messages for r in m.tool_results)
    assert result.output == ("From b." if claims_b else "From a.")


async def test_a_tool_can_transfer_but_not_if_it_then_fails_or_names_a_stranger():
    def escalate(to: str, fail: bool, ctx: Context) -> str:
        ctx.transfer(to)
        if fail:
            raise OSError
        return "Escalated."

    calls = [("boss", True), ("nobody", False), ("boss", False)]
    replies = [ToolCall("escalate", {"to": to, "fail": fail}) for to, fail in calls]
    root = scripted(*replies, tools=[escalate], sub_agents=[scripted("Boss here.", name="boss")])
    assert (await run(root)).output == "Boss here."
    assert results_seen(root) == ["Error: the tool failed with OSError.", "Error: the tool failed with UsageError."]


async def test_agents_that_keep_transferring_hit_a_limit():
    root = desk(*[transfer("other")] * 50, to=[scripted(*[transfer("desk")] * 50, name="other")])
    with pytest.raises(TooManyTransfers, match="other"):
        await run(root)


async def test_the_limit_on_transfers_holds_through_a_workflow_too():
    worker = scripted(*["Done."] * 60, name="worker", hand_over_to="desk")
    root = desk(*[transfer("flow")] * 60, to=[SequentialAgent("flow", [worker])])
    with pytest.raises(TooManyTransfers):
        await run(root)


async def test_a_long_loop_may_transfer_in_every_round():
    router = desk(*[transfer("worker")] * 40, to=[scripted(*["Done."] * 40, name="worker")])
    assert (await run(LoopAgent("loop", [router], max_iterations=40))).status == "completed"


async def test_a_sequence_goes_on_after_the_target_of_its_childs_transfer():
    after = scripted("Summary.", name="after")
    root = SequentialAgent("root", [desk(transfer("billing"), to=[scripted("49.", name="billing")]), after])
    assert (await run(root)).output == "Summary."
    assert seen(after)[-1] == said("billing", "49.")


async def test_the_answer_to_a_pause_goes_to_whoever_paused(store):
    bank = Bank()
    root = desk(transfer("payer"), to=[bank.payer(transfer_to_parent=False)])
    paused = await run(root, store)
    assert paused.interrupts[0].path == ("desk", "payer")
    assert ((await resume(root, store, paused, True)).output, bank.paid, asked(root)) == ("payer done", [5], [1])


async def test_an_agent_hands_over_when_it_finishes_and_not_while_it_is_paused(store):
    bank = Bank()
    root = desk(transfer("payer"), "All done.", to=[bank.payer(hand_over_to="desk", output_key="receipt")])
    paused = await run(root, store)
    assert asked(root) == [1]

    result = await resume(root, store, paused, True)
    assert (result.output, result.state) == ("All done.", {"receipt": "payer done"})
    assert seen(root)[-1] == said("payer", "payer done")


async def test_an_agent_that_exits_does_not_hand_over():
    root = desk(transfer("worker"), to=[scripted(exit_with("Bye."), name="worker", tools=[exit], hand_over_to="desk")])
    assert ((await run(root)).output, asked(root)) == ("Bye.", [1])


async def test_a_misspelt_hand_over_is_refused_before_the_agent_has_any_effect():
    bank = Bank()
    with pytest.raises(UsageError, match="'dsek'"):
        worker = scripted(pay(), "Paid.", name="worker", tools=[tool(bank.send, name="pay")], hand_over_to="dsek")
        await run(desk(transfer("worker"), to=[worker]))
    assert bank.paid == []


async def test_output_key_gets_the_agents_own_answer_without_its_reasoning():
    billing = scripted([Reasoning("Hmm."), "It is 49."], name="billing", output_key="billing")
    root = scripted(["One moment.", transfer("billing")], sub_agents=[billing], output_key="desk")
    assert (await run(root)).state == {"billing": "It is 49."}


async def test_only_the_roots_global_instruction_counts_and_it_comes_first():
    helper = scripted("Hi.", name="helper", description="Helps.", instruction="Help.", global_instruction="Ignored.")
    child = scripted(
        ToolCall("helper", {"request": "?"}),
        "Bye.",
        name="child",
        instruction=lambda ctx: f"You are {ctx.agent.name}.",
        global_instruction="Ignored.",
        tools=[helper.as_tool()],
    )
    await run(scripted(transfer("child"), global_instruction="Be {tone}.", sub_agents=[child]), state={"tone": "kind"})

    first, second, third = requests_of(child)[0].instruction.split("\n\n")
    assert (first, second) == ("Be kind.", "You are child.") and "transfer_to_agent" in third
    assert requests_of(helper)[0].instruction == "Be kind.\n\nHelp."


async def second_turn(root, store, later_root=None):
    await run(root, store, "first", session_id="s")
    return await run(later_root or root, store, "second", session_id="s")


async def test_the_next_message_goes_to_the_agent_that_has_the_conversation(store):
    leaf = scripted("1", transfer("middle"), name="leaf")
    root = desk(transfer("middle"), to=[scripted(transfer("leaf"), "2", "3", name="middle", sub_agents=[leaf])])
    result = await second_turn(root, store)
    assert [message.author for message in result.messages] == [None, "leaf", "leaf", "middle"]
    assert (await run(root, store, "third", session_id="s")).output == "3"
    assert asked(root) == [1]


async def test_a_turn_that_stays_with_its_agent_reports_no_transfer():
    async with Runner(desk(transfer("billing"), to=[scripted("1", "2", name="billing")]), store="memory") as runner:
        await runner.run("first", session_id="s")
        events = await events_of(runner.run("second", session_id="s"))
    assert [event.path for event in events if event.type == "message"] == [("desk", "billing")]
    assert [event for event in events if event.type == "transfer"] == []


async def speak(ctx: Context, input: str) -> str:
    return "Spoken."


@pytest.mark.parametrize(
    "child",
    [
        lambda: scripted("1", name="child", transfer_to_parent=False),
        lambda: SequentialAgent("child", [scripted("1")]),
        lambda: custom(speak, name="child"),
    ],
    ids=["forbidden", "workflow", "custom"],
)
async def test_the_next_message_goes_to_the_root_if_the_author_could_not_hand_it_back(child, store):
    assert (await second_turn(desk(transfer("child"), "Root.", to=[child()]), store)).output == "Root."


async def test_the_next_message_goes_to_the_root_if_an_ancestor_could_not_hand_it_back(store):
    leaf = scripted("1", name="leaf")
    middle = scripted(transfer("leaf"), name="middle", sub_agents=[leaf], transfer_to_parent=False)
    assert (await second_turn(desk(transfer("middle"), "Root.", to=[middle]), store)).output == "Root."


async def test_an_author_that_left_the_tree_is_skipped(store):
    middle = scripted(transfer("leaf"), name="middle", sub_agents=[scripted("1", name="leaf")])
    later = desk(to=[scripted("Middle.", name="middle")])
    assert (await second_turn(desk(transfer("middle"), to=[middle]), store, later)).output == "Middle."


async def test_a_later_turn_can_pause_in_the_agent_that_has_the_conversation(store):
    bank = Bank()
    root = desk(transfer("payer"), to=[scripted("1", pay(), "2", name="payer", tools=[bank.pay])])
    result = await resume(root, store, await second_turn(root, store), True)
    assert (result.output, bank.paid, asked(root)) == ("2", [5], [1])
