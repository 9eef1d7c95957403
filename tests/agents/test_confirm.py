"""An approval covers exactly the call that was shown."""

import itertools
from datetime import date
from decimal import Decimal
from typing import Annotated, Any

import pytest
from pydantic import AfterValidator, BaseModel, Field, SecretStr

from bide import (
    Approve,
    Context,
    InvalidAnswer,
    Outcome,
    Reject,
    ReplayMismatch,
    Rerun,
    Runner,
    ToolCall,
    tool,
)
from tests.support import answer, requests_of, results_seen, scripted

ACME = {"vendor": "Acme", "amount": 9000}
Cents = Annotated[int, AfterValidator(lambda yuan: yuan * 100)]


@pytest.fixture
def paid() -> list:
    return []


@pytest.fixture
def pay(paid):
    def pay(vendor: str, amount: Annotated[int, Field(gt=0)], currency: str = "CNY") -> str:
        """Pay a vendor."""
        paid.append((vendor, amount, currency))
        return "Paid."

    return pay


@pytest.fixture
def ask(store):
    """Runs one call of a function up to its confirmation."""

    async def ask(fn, arguments, confirm=True, **options):
        agent = scripted(ToolCall("pay", arguments, "c1"), "Done.", tools=[tool(fn, name="pay", confirm=confirm)])
        runner = Runner(agent, store=store)
        return runner, await runner.run("Go", **options)

    return ask


def deployed(store, *tools) -> Runner:
    return Runner(scripted("Done.", tools=tools), store=store)


@pytest.mark.parametrize("approval", [Approve(), True, Approve(args=ACME)], ids=["approve", "true", "no real edit"])
async def test_the_call_is_shown_with_its_defaults_and_runs_once_it_is_approved(approval, ask, pay, paid):
    runner, paused = await ask(pay, ACME)
    [question] = paused.interrupts
    assert (paused.status, paused.output, paid) == ("paused", None, [])
    assert (question.kind, question.tool, question.call_id, question.path) == ("confirm", "pay", "c1", ("agent",))
    assert question.args == {**ACME, "currency": "CNY"}
    assert "Pay a vendor." in question.info and question.answer_schema["required"] == ["vendor", "amount"]
    result = await answer(runner, paused, approval)
    assert (result.output, result.interrupts, paid) == ("Done.", [], [("Acme", 9000, "CNY")])
    assert [message.text for message in requests_of(runner.root)[1].messages] == ["Go", "", "Paid."]


@pytest.mark.parametrize(("rejection", "told"), [(Reject("Over {budget}"), "Over {budget}"), (False, "rejected")])
async def test_a_rejected_call_does_not_run_and_the_model_is_told(rejection, told, ask, pay, paid):
    runner, paused = await ask(pay, ACME)
    assert (await answer(runner, paused, rejection)).output == "Done."
    assert paid == [] and told in results_seen(runner.root)[0]


async def test_resuming_without_a_decision_is_no_approval(ask, pay, paid):
    runner, paused = await ask(pay, ACME)
    for answers in None, {}:
        assert (await runner.resume(paused.run_id, answers)).interrupts == paused.interrupts
    assert (paid, len(requests_of(runner.root))) == ([], 1)


async def test_nothing_but_a_decision_that_fits_is_taken_and_a_wrong_one_changes_nothing(ask, pay, paid):
    runner, paused = await ask(pay, ACME)
    events = [event async for event in runner.events(paused.run_id)]
    edits = [{}, {"amount": 1}, ACME | {"amount": 0}, ACME | {"amount": "1"}, ACME | {"amount": float("nan")}, [1]]
    others = ["no", "yes", 1, 0, None, {"approve": True}, Approve, Rerun(), Outcome("Paid."), Reject(None)]
    for wrong in [*others, *map(Approve, [*edits, ACME | {"urgent": True}])]:
        with pytest.raises(InvalidAnswer):
            await answer(runner, paused, wrong)
    assert (await runner.get(paused.run_id), paid) == (paused, [])
    assert [event async for event in runner.events(paused.run_id)] == events


async def test_an_edit_runs_with_the_optional_values_shown_and_the_model_is_told(ask, pay, paid):
    runner, paused = await ask(pay, ACME | {"currency": "EUR"})
    await answer(runner, paused, Approve(args={"vendor": "Acme", "amount": 300}))
    [seen] = results_seen(runner.root)
    assert paid == [("Acme", 300, "EUR")]
    assert "edited" in seen and '"amount":300' in seen and seen.endswith("Paid.")


async def test_an_edit_counts_even_if_python_finds_the_values_equal(ask, paid):
    def pay(limit: Any) -> None:
        paid.append(limit)

    await answer(*await ask(pay, {"limit": 0}), Approve(args={"limit": False}))
    assert paid[0] is False


async def test_the_model_hears_of_an_edit_even_if_the_call_then_fails(ask):
    def pay(amount: int) -> None:
        raise ConnectionError

    runner, paused = await ask(pay, {"amount": 9000})
    await answer(runner, paused, Approve(args={"amount": 300}))
    assert "300" in results_seen(runner.root)[0]


async def test_only_the_call_that_needs_it_is_asked_about_and_each_runs_once(store, pay, paid):
    def log() -> str:
        paid.append("log")
        return "Logged."

    agent = scripted([ToolCall("pay", ACME), ToolCall("log")], "Done.", tools=[log, tool(pay, confirm=True)])
    runner = Runner(agent, store=store)
    paused = await runner.run("Go")
    assert ([question.tool for question in paused.interrupts], paid) == (["pay"], ["log"])
    await answer(runner, paused, True)
    assert (paid, results_seen(agent)) == (["log", ("Acme", 9000, "CNY")], ["Paid.", "Logged."])


async def test_identical_calls_each_need_an_approval_of_their_own(store, pay, paid):
    call = ToolCall("pay", ACME, "same")
    runner = Runner(scripted([call, call], call, tools=[tool(pay, confirm=True)]), store=store)
    first, second = (await runner.run("Go", run_id="r")).interrupts
    assert ((await runner.resume("r", {second.id: True})).interrupts, len(paid)) == ([first], 1)
    [third] = (await runner.resume("r", {first.id: False})).interrupts
    assert (len({first.id, second.id, third.id}), len(paid)) == (3, 1)


async def over_limit(args: dict, ctx: Context) -> bool:
    return args["amount"] > ctx.state["limit"]


@pytest.mark.parametrize(
    "predicate",
    [lambda args: args["amount"] > 5000, over_limit, lambda args, limit=5000: args["amount"] > limit],
    ids=["sync", "async with the context", "with a default"],
)
async def test_a_predicate_judges_the_validated_arguments(predicate, ask, pay, paid):
    for amount, status in (5000, "completed"), ("5001", "paused"):
        _, result = await ask(pay, ACME | {"amount": amount}, predicate, state={"limit": 5000})
        assert result.status == status
    assert (result.interrupts[0].args["amount"], paid) == (5001, [("Acme", 5000, "CNY")])


async def test_nobody_is_asked_about_invalid_arguments(ask, pay):
    runner, result = await ask(pay, ACME | {"amount": -1})
    assert result.status == "completed" and "amount" in results_seen(runner.root)[0]


@pytest.mark.parametrize(
    "predicate",
    [lambda args: args["misspelt"], lambda args, ctx: ctx.state.update(limit=0)],
    ids=["raises", "writes state"],
)
async def test_a_broken_predicate_never_lets_the_call_through(predicate, ask, pay, paid):
    await ask(pay, ACME, predicate)
    assert paid == []


async def test_the_approved_tool_sees_the_original_user_and_state(ask, paid):
    def pay(ctx: Context) -> None:
        paid.append((ctx.user_id, ctx.session_id, dict(ctx.state)))

    state = {"team": "ops", "user:tier": "gold", "temp:draft": 1}
    await answer(*await ask(pay, {}, user_id="ann", session_id="s", state=state), True)
    assert paid == [("ann", "s", state)]


async def test_what_default_factories_made_for_the_question_is_what_runs(ask, paid):
    numbers = itertools.count(1)

    class Invoice(BaseModel):
        total: Decimal
        number: int = Field(default_factory=lambda: next(numbers))

    def pay(invoice: Invoice, day: date = date(2031, 5, 1), batch: int = Field(default_factory=lambda: next(numbers))):
        paid.append({"invoice": invoice.model_dump(mode="json"), "day": day.isoformat(), "batch": batch})

    runner, paused = await ask(pay, {"invoice": {"total": "0.10"}})
    await answer(runner, paused, True)
    assert paid == [paused.interrupts[0].args]
    assert paid == [{"invoice": {"total": "0.10", "number": 1}, "day": "2031-05-01", "batch": 2}]


@pytest.mark.parametrize(("approval", "cents"), [(Approve(), 500), (Approve(args={"amount": 7, "pin": "1234"}), 700)])
async def test_a_value_is_converted_once_and_a_secret_is_not_replaced_by_its_mask(approval, cents, ask, paid):
    def pay(amount: Cents, pin: SecretStr, fee: Cents = 30) -> None:
        paid.append((amount, pin.get_secret_value(), fee))

    await answer(*await ask(pay, {"amount": 5, "pin": "1234"}), approval)
    assert paid == [(cents, "1234", 30)]


async def test_a_secret_default_runs_but_is_not_shown(ask, paid):
    def pay(key: SecretStr = SecretStr("hunter2")) -> None:  # noqa: B008
        paid.append(key.get_secret_value())

    runner, paused = await ask(pay, {})
    await answer(runner, paused, True)
    assert paid == ["hunter2"] and "hunter2" not in repr(paused)


@pytest.mark.parametrize(("kind", "sent"), [(SecretStr, "1234"), (Cents, 5)], ids=["secret", "converted"])
async def test_a_default_is_shown_and_kept_beside_a_field_that_must_stay_as_sent(kind, sent, ask, paid):
    accounts = itertools.count(1)

    class Order(BaseModel):
        detail: kind
        account: int = Field(default_factory=lambda: next(accounts))

    def pay(order: Order) -> None:
        paid.append(order.account)

    runner, paused = await ask(pay, {"order": {"detail": sent}})
    await answer(runner, paused, True)
    assert paid == [paused.interrupts[0].args["order"].get("account")]


async def test_an_aliased_argument_is_shown_and_edited_under_its_alias(ask, paid):
    def pay(source: Annotated[str, Field(alias="from")] = "savings") -> None:
        paid.append(source)

    runner, paused = await ask(pay, {})
    assert paused.interrupts[0].args == {"from": "savings"}
    await answer(runner, paused, Approve(args={"from": "current"}))
    assert paid == ["current"]


async def test_an_edit_that_a_validator_refuses_opens_the_same_question_again(ask, paid):
    def known(vendor: str) -> str:
        if vendor != "Acme":
            raise ValueError("no such vendor")
        return vendor

    def pay(vendor: Annotated[str, AfterValidator(known)]) -> None:
        paid.append(vendor)

    runner, paused = await ask(pay, {"vendor": "Acme"})
    [again] = (reopened := await answer(runner, paused, Approve(args={"vendor": "Acne"}))).interrupts
    assert (again.id, again.args, paid) == (paused.interrupts[0].id, {"vendor": "Acme"}, [])
    assert "no such vendor" in again.error
    assert (await runner.resume(paused.run_id)).interrupts == [again]
    await answer(runner, reopened, True)
    assert (paid, results_seen(runner.root)) == (["Acme"], ["null"])


@pytest.mark.parametrize("confirm", [False, lambda args: False], ids=["removed", "relaxed"])
async def test_an_open_question_stands_after_a_deploy_drops_the_confirmation(confirm, store, ask, pay, paid):
    _, paused = await ask(pay, ACME)
    runner = deployed(store, tool(pay, confirm=confirm))
    assert (await runner.resume(paused.run_id)).interrupts == paused.interrupts
    await answer(runner, paused, Reject("Too much"))
    assert paid == [] and "Too much" in results_seen(runner.root)[0]


async def test_a_default_that_a_deploy_changes_runs_as_it_was_shown(store, ask, pay, paid):
    _, paused = await ask(pay, ACME)

    def new(vendor: str, amount: int, currency: str = "USD") -> None:
        paid.append(currency)

    await answer(deployed(store, tool(new, name="pay", confirm=True)), paused, True)
    assert paid == ["CNY"]


async def test_arguments_that_no_longer_fit_after_a_deploy_are_asked_about_again_and_can_be_completed(
    store, ask, pay, paid
):
    _, paused = await ask(pay, ACME)

    def new(vendor: str, amount: int, currency: str, account: str) -> None:
        paid.append(account)

    runner = deployed(store, tool(new, name="pay", confirm=True))
    [again] = (await answer(runner, paused, True)).interrupts
    assert (again.id, paid) == (paused.interrupts[0].id, []) and "account" in again.error
    await answer(runner, paused, Approve(args=again.args | {"account": "main"}))
    assert paid == ["main"]


async def test_an_edit_can_follow_a_deploy_that_renames_a_parameter(store, ask, pay, paid):
    _, paused = await ask(pay, ACME)

    def new(payee: str, amount: int, currency: str = "CNY") -> None:
        paid.append(payee)

    runner = deployed(store, tool(new, name="pay", confirm=True))
    assert (await answer(runner, paused, True)).status == "paused"
    await answer(runner, paused, Approve(args={"payee": "Acme", "amount": 9000}))
    assert paid == ["Acme"]


async def test_a_deploy_that_renames_the_tool_is_refused_and_uses_no_answer(store, ask, pay, paid):
    runner, paused = await ask(pay, ACME)
    with pytest.raises(ReplayMismatch, match="'pay'"):
        await answer(deployed(store, tool(pay, name="settle")), paused, True)
    assert (await runner.get(paused.run_id), paid) == (paused, [])
    assert (await answer(runner, paused, True)).output == "Done."


async def test_an_approved_tool_that_asks_a_question_is_not_confirmed_again(ask, paid):
    def pay(amount: int, ctx: Context) -> None:
        paid.append((amount, ctx.interrupt("The code?", answer=str)))

    runner, paused = await ask(pay, {"amount": 9000})
    asking = await answer(runner, paused, Approve(args={"amount": 300}))
    assert [(question.kind, question.args) for question in asking.interrupts] == [("input", {"amount": 300})]
    assert ((await answer(runner, asking, "1234")).output, paid) == ("Done.", [(300, "1234")])
