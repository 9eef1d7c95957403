import asyncio
from dataclasses import dataclass
from datetime import date
from decimal import Decimal

import pytest
from pydantic import BaseModel

from bide import (
    BaseAgent,
    Context,
    LoopAgent,
    Message,
    ModelError,
    ParallelAgent,
    Runner,
    SequentialAgent,
    UnstorableValue,
    UsageError,
)
from bide.tools import exit, exit_loop
from tests.support import custom, scripted
from tests.teams import EXIT_LOOP, Bank, asked, exit_with, pay, resume, run, said, seen, transfer


class Invoice(BaseModel):
    amount: Decimal
    due: date


@dataclass
class Receipt:
    number: int


INVOICE = Invoice(amount=Decimal("19.90"), due=date(2030, 1, 2))
INVOICE_JSON = '{"amount":"19.90","due":"2030-01-02"}'


async def bill(ctx: Context, input) -> Invoice:
    return INVOICE


async def receipts(ctx: Context, input) -> list[Receipt]:
    return [Receipt(1)]


async def test_it_runs_its_sub_agents_in_any_order_and_more_than_once():
    class Picky(BaseAgent):
        async def run(self, ctx, input):
            a, b = self.sub_agents
            return [await ctx.run(b), await ctx.run(a, "other input"), await ctx.run(b)]

    a, b = scripted("a1", name="a"), scripted("b1", "b2", name="b")
    assert (await run(Picky("picky", sub_agents=[a, b]))).output == ["b1", "a1", "b2"]
    assert (seen(b, 0), seen(a)) == (["go"], ["go", said("b", "b1"), "other input"])


async def test_an_agent_without_a_run_method_says_so():
    with pytest.raises(UsageError, match="async def run"):
        await run(BaseAgent("bare"))


@pytest.mark.parametrize("declared", [True, False], ids=["sub-agent", "any agent"])
async def test_a_child_that_paused_resumes_and_no_earlier_step_repeats(store, declared):
    bank = Bank()
    payer = bank.payer(amount=2)

    async def flow(ctx: Context, input):
        await ctx.step("fee", bank.send, 1)
        return await ctx.run(payer)

    root = custom(flow, sub_agents=[payer] if declared else [])
    result = await resume(root, store, await run(root, store), True)
    assert (result.output, bank.paid, asked(payer)) == ("payer done", [1, 2], [2])


async def test_a_workflow_that_is_built_inside_the_agent_can_pause_and_resume(store):
    bank = Bank()
    payer = bank.payer()

    async def flow(ctx: Context, input):
        return await ctx.run(ParallelAgent("team", [payer]))

    result = await resume(custom(flow), store, await run(custom(flow), store), True)
    assert (result.output, bank.paid) == ({"payer": "payer done"}, [5])


@pytest.mark.parametrize("return_exceptions", [False, True])
async def test_gathered_children_pause_together_and_enter_the_history_in_call_order(store, return_exceptions):
    bank = Bank()
    a, b = bank.payer("a", 1), bank.payer("b", 2)

    async def both(ctx: Context, input):
        return await asyncio.gather(ctx.run(a), ctx.run(b), return_exceptions=return_exceptions)

    root = custom(both, sub_agents=[a, b])
    paused = await run(root, store)
    async with Runner(root, store=store) as runner:
        for question in reversed(paused.interrupts):
            result = await runner.resume(paused.run_id, {question.id: True})

    assert (result.output, bank.paid) == (["a done", "b done"], [2, 1])
    assert [message.author for message in result.messages] == [None, *"aaabbb", "custom"]
    assert seen(a) == ["go", "", "paid 1"]


async def test_one_agent_mapped_over_items_sees_only_its_own_item(store):
    def reply(request):
        last = request.messages[-1]
        return " ".join(message.text for message in request.messages) if last.role == "tool" else pay(int(last.text))

    bank = Bank()
    payer = scripted(*[reply] * 6, tools=[bank.pay])

    async def each(ctx: Context, input):
        return await ctx.map(lambda ctx, amount: ctx.run(payer, amount), ["1", "2", "3"], concurrency=1)

    root = custom(each, sub_agents=[payer])
    result = await resume(root, store, await run(root, store), True, True, True)
    assert (result.output, bank.paid) == (["go 1  paid 1", "go 2  paid 2", "go 3  paid 3"], [1, 2, 3])


async def test_a_childs_error_that_was_caught_is_caught_again_and_not_retried(store):
    first, spare = scripted(ModelError("down", status=503), name="first"), scripted("spare", name="spare")

    async def fall_back(ctx: Context, input):
        try:
            return await ctx.run(first)
        except ModelError as error:
            return [await ctx.run(spare), ctx.interrupt("OK?"), error.status]

    root = custom(fall_back, sub_agents=[first, spare])
    result = await resume(root, store, await run(root, store), "yes")
    assert (result.output, asked(first, spare)) == (["spare", "yes", 503], [1, 1])


@pytest.mark.parametrize("given", [INVOICE, INVOICE.model_dump(mode="json"), INVOICE_JSON])
async def test_its_input_and_output_keep_their_types_across_a_pause(store, given):
    async def double(ctx: Context, input: Invoice) -> Invoice:
        return Invoice(amount=input.amount * ctx.interrupt("Times?", answer=int), due=input.due)

    root = custom(double)
    result = await resume(root, store, await run(root, store, given), 2)
    async with Runner(root, store=store) as runner:
        stored = await runner.get(result.run_id)
    assert result.output == stored.output == Invoice(amount=Decimal("39.80"), due=INVOICE.due)


@pytest.mark.parametrize("declared", [True, False], ids=["sub-agent", "any agent"])
async def test_a_finished_childs_typed_output_comes_back_through_workflows_after_a_resume(store, declared):
    fork = ParallelAgent("fork", [SequentialAgent("line", [custom(bill, "bill")]), custom(receipts, "receipts")])
    team, outputs = LoopAgent("team", [fork], max_iterations=1), []

    async def flow(ctx: Context, input):
        outputs.append(await ctx.run(team))
        ctx.interrupt("OK?")

    root = custom(flow, sub_agents=[team] if declared else [])
    await resume(root, store, await run(root, store), "yes")
    assert outputs == [{"line": INVOICE, "receipts": [Receipt(1)]}] * 2


async def test_the_typed_output_of_a_transfers_target_is_the_runs_output():
    assert (await run(scripted(transfer("bill"), sub_agents=[custom(bill, "bill")]))).output == INVOICE


async def test_a_childs_output_that_was_changed_in_place_is_returned_and_told_as_changed():
    async def items(ctx: Context, input) -> list[str]:
        return ["tea"]

    child, reader = custom(items, "items"), scripted("ok", name="reader")

    async def extend(ctx: Context, input) -> list[str]:
        found = await ctx.run(child)
        found.append("milk")
        return found

    await run(SequentialAgent("root", [custom(extend, "extend", [child]), reader]))
    assert seen(reader)[-1] == said("extend", '["tea","milk"]')


async def test_an_agents_own_annotation_decides_the_type_of_what_it_passes_on():
    child = custom(bill, "bill")

    async def wrong(ctx: Context, input) -> int:
        return await ctx.run(child)

    async def right(ctx: Context, input) -> Invoice:
        return await ctx.run(child)

    assert (await run(custom(right))).output == INVOICE
    with pytest.raises(UnstorableValue):
        await run(custom(wrong))


async def test_an_output_that_would_not_come_back_is_refused_and_a_fix_repeats_no_step(store):
    bank = Bank()

    async def untyped(ctx: Context, input):
        await ctx.step("pay", bank.send, 5)
        return INVOICE

    async def typed(ctx: Context, input) -> Invoice:
        return await untyped(ctx, input)

    with pytest.raises(UnstorableValue, match="'custom'"):
        await run(custom(untyped), store, run_id="r")
    async with Runner(custom(typed), store=store) as runner:
        assert ((await runner.resume("r")).output, bank.paid) == (INVOICE, [5])


@pytest.mark.parametrize("wrap", [lambda agent: agent, lambda agent: SequentialAgent("root", [agent])])
async def test_an_input_that_does_not_fit_the_input_type_is_refused_and_nothing_is_stored(store, wrap):
    agent = scripted("Filed.", input_type=Invoice)
    async with Runner(wrap(agent), store=store) as runner:
        for wrong in {"amount": 5}, "pay it":
            with pytest.raises(UsageError, match="Invoice"):
                await runner.run(wrong)
        assert await runner.list_runs() == []
        await runner.run(INVOICE)
    assert seen(agent) == [INVOICE_JSON]


async def test_messages_do_not_get_past_a_typed_input():
    async def file(ctx: Context, input: Invoice) -> str:
        return type(input).__name__

    with pytest.raises(UsageError, match="Invoice"):
        await run(custom(file), input=[Message.user("pay it")])


async def test_an_input_that_fits_only_the_first_child_is_refused_by_name():
    async def file(ctx: Context, input: Invoice) -> None: ...

    with pytest.raises(UsageError, match="'file'"):
        await run(SequentialAgent("root", [scripted("ok"), custom(file, "file")]), input="pay it")


async def test_its_own_output_joins_the_history_and_a_passed_on_one_is_not_repeated():
    inner, reader = scripted("Inner.", name="inner"), scripted("ok", name="reader")

    async def pass_on(ctx: Context, input):
        return await ctx.run(inner)

    await run(SequentialAgent("root", [custom(bill, "bill"), custom(pass_on, "wrapper", [inner]), reader]))
    assert seen(reader) == ["go", said("bill", INVOICE_JSON), said("inner", "Inner.")]


@pytest.mark.parametrize("declared", [True, False], ids=["sub-agent", "any agent"])
async def test_a_childs_exit_skips_the_rest_of_its_callers_code(declared):
    bank, child = Bank(), scripted(exit_with("Fraud."), tools=[exit])

    async def flow(ctx: Context, input) -> Invoice:
        await ctx.run(child)
        await ctx.step("pay", bank.send, 5)
        return INVOICE

    assert ((await run(custom(flow, sub_agents=[child] if declared else []))).output, bank.paid) == ("Fraud.", [])


async def test_a_childs_exit_is_not_lost_in_a_gather_that_collects_exceptions():
    bank, child = Bank(), scripted(exit_with("Fraud."), tools=[exit])

    async def flow(ctx: Context, input):
        await asyncio.gather(ctx.run(child), return_exceptions=True)
        return await ctx.step("pay", bank.send, 5)

    assert ((await run(custom(flow, sub_agents=[child]))).output, bank.paid) == ("Fraud.", [])


async def test_it_can_exit_the_run_itself():
    async def guard(ctx: Context, input) -> str:
        ctx.exit()
        return "Refused."

    assert (await run(SequentialAgent("root", [custom(guard), scripted(name="never")]))).output == "Refused."


async def test_a_childs_loop_exit_lets_it_finish_and_then_ends_the_loop():
    child = scripted(EXIT_LOOP, tools=[exit_loop])

    async def wrapper(ctx: Context, input) -> str:
        await ctx.run(child)
        return "Finished."

    root = LoopAgent("loop", [custom(wrapper, sub_agents=[child]), scripted(name="never")])
    assert (await run(root)).output == "Finished."


async def test_it_can_transfer_and_keeps_its_choice_when_the_state_changes_before_the_resume(store):
    async def route(ctx: Context, input):
        ctx.transfer(ctx.state["app:on_duty"])

    bank = Bank()
    root = custom(route, sub_agents=[bank.payer("day", 1), bank.payer("night", 2)])
    paused = await run(root, store, state={"app:on_duty": "day"})
    await run(scripted("ok"), store, state={"app:on_duty": "night"})
    assert ((await resume(root, store, paused, True)).output, bank.paid) == ("day done", [1])
