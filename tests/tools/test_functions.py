"""Tools made of typed functions: what the model is shown, and what the function is given."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field

from bide import Context, UsageError, tool
from tests.support import scripted
from tests.tools.support import result_of, spec_of


def google(vendor: str, amount: float, ctx: Context) -> None:
    """Pay a vendor.

    Never twice.

    Args:
        vendor: Who is paid.
        amount (float): How much,
            in yuan.
        ctx: The context.

    Returns:
        Nothing.
    """


def numpy(vendor: str, amount: float) -> None:
    """Pay a vendor.

    Never twice.

    Parameters
    ----------
    vendor : str
        Who is paid.
    amount : float
        How much,
        in yuan.
    """


def sphinx(vendor: str, amount: float) -> None:
    """Pay a vendor.

    Never twice.

    :param vendor: Who is paid.
    :param float amount: How much,
        in yuan.
    :returns: Nothing.
    """


@pytest.mark.parametrize("fn", [google, numpy, sphinx])
async def test_each_docstring_style_describes_the_tool_and_its_parameters(fn):
    spec = await spec_of(fn)
    assert (spec.name, spec.description) == (fn.__name__, "Pay a vendor.\n\nNever twice.")
    assert spec.schema == {
        "type": "object",
        "properties": {
            "vendor": {"type": "string", "description": "Who is paid."},
            "amount": {"type": "number", "description": "How much, in yuan."},
        },
        "required": ["vendor", "amount"],
        "additionalProperties": False,
    }


@pytest.mark.parametrize(
    "docstring",
    [
        "Pay.\n\nArgs:\n    amount: How much.\n\nNever pay an invoice twice.",
        "Pay.\n\nArgs:\n    amount: How much.\n\nWarning:\n    Never pay an invoice twice.",
        "Pay.\n\nParameters\n----------\namount : float\n    How much.\n\nNotes\n-----\nNever pay an invoice twice.",
        "Pay.\n\nRule: Never pay an invoice twice.\n\nArgs:\n    amount: How much.",
        "Pay.\n\n:warning: Never pay an invoice twice.\n:param amount: How much.",
    ],
    ids=["prose after the arguments", "google warning", "numpy notes", "prose with a colon", "sphinx warning"],
)
async def test_guidance_anywhere_in_a_docstring_reaches_the_model(docstring):
    def pay(amount: float) -> None: ...

    pay.__doc__ = docstring
    spec = await spec_of(pay)
    assert "Never pay an invoice twice." in spec.description
    assert spec.schema["properties"]["amount"]["description"] == "How much."


async def test_the_schema_has_choices_limits_and_defaults():
    def order(size: Literal["S", "L"], count: Annotated[int, Field(gt=0, description="How many.")] = 1) -> None: ...

    schema = (await spec_of(order)).schema
    assert schema["properties"] == {
        "size": {"type": "string", "enum": ["S", "L"]},
        "count": {"type": "integer", "exclusiveMinimum": 0, "default": 1, "description": "How many."},
    }
    assert schema["required"] == ["size"]


async def test_a_function_without_a_docstring_has_no_description():
    assert (await spec_of(tool(lambda: None, name="nothing"))).description == ""


async def test_the_decorator_renames_and_describes_and_leaves_the_function_callable():
    @tool(name="plus", description="加法")
    def add(a: int, b: int) -> int:
        """Not this."""
        return a + b

    spec = await spec_of(add)
    assert (spec.name, spec.description, add(1, b=2)) == ("plus", "加法", 3)


@pytest.mark.parametrize("annotation", [Context, Context[dict], Context | None, Annotated[Context, "note"]])
async def test_the_context_is_hidden_under_any_name_and_the_model_cannot_fill_it(annotation):
    def who(run: annotation, greeting: str) -> str:
        return f"{greeting} {run.agent.name}"

    assert list((await spec_of(who)).schema["properties"]) == ["greeting"]
    assert (await result_of(who, {"greeting": "Hi"})).text == "Hi agent"
    assert (await result_of(who, {"greeting": "Hi", "run": {}})).is_error


@dataclass
class Line:
    sku: str
    price: Decimal


async def test_arguments_arrive_as_the_annotated_types():
    got = []

    def book(day: date, lines: list[Line], pair: tuple[int, int], *, tags: frozenset[str] = frozenset()) -> None:
        got.extend([day, lines, pair, tags])

    await result_of(book, {"day": "2031-05-01", "lines": [{"sku": "a", "price": "19.90"}], "pair": [1, 2]})
    assert got == [date(2031, 5, 1), [Line("a", Decimal("19.90"))], (1, 2), frozenset()]


async def test_parameters_may_have_names_that_pydantic_reserves():
    def find(schema: str, json: int, model_config: str, _id: int, copy: bool = False) -> list:
        return [schema, json, model_config, _id, copy]

    result = await result_of(find, {"schema": "s", "json": 1, "model_config": "m", "_id": 2})
    assert result.text == '["s",1,"m",2,false]'


async def test_an_alias_is_the_name_that_the_model_uses():
    def send(sender: Annotated[str, Field(alias="from")]) -> str:
        return sender

    assert (await spec_of(send)).schema["required"] == ["from"]
    assert (await result_of(send, {"from": "Ann"})).text == "Ann"


async def test_a_mutable_default_is_not_shared_between_calls():
    @tool
    def collect(item: str, into: list[str] = []) -> list[str]:  # noqa: B006
        into.append(item)
        return into

    assert [(await result_of(collect, {"item": item})).text for item in "ab"] == ['["a"]', '["b"]']


@pytest.mark.parametrize(
    ("arguments", "told"),
    [
        ({}, "amount"),
        ({"amount": "lots"}, "amount"),
        ({"amount": None}, "amount"),
        ({"amount": -1}, "greater than 0"),
        ({"amount": "NaN"}, "amount"),
        ({"amount": "Infinity"}, "amount"),
        ({"amount": 1, "urgent": True}, "urgent"),
        ('{"amount": 1', '{"amount": 1'),
        ('{"amount": NaN}', "JSON"),
        ('{"amount": 1e999}', "1e999"),
        ("[1]", "JSON object"),
    ],
)
async def test_bad_arguments_go_back_to_the_model_and_the_tool_does_not_run(arguments, told):
    paid = []

    def pay(amount: Annotated[float, Field(gt=0)]) -> None:
        paid.append(amount)

    result = await result_of(pay, arguments)
    assert result.is_error and told in result.text
    assert paid == []


class Payment(BaseModel):
    amount: float


@pytest.mark.parametrize("amount", ["NaN", "inf"])
async def test_a_number_that_no_limit_can_catch_is_refused_inside_a_model_too(amount):
    paid = []

    @tool(confirm=lambda args: 5000 < args["payment"].amount < 10**9)
    def pay(payment: Payment) -> None:
        paid.append(payment)

    result = await result_of(pay, {"payment": {"amount": amount}})
    assert (paid, result.is_error) == ([], True)


class Account:
    def __init__(self, balance: int) -> None:
        self.balance = balance

    def deposit(self, amount: int) -> int:
        """Add money."""
        return self.balance + amount

    @tool(name="withdraw")
    async def take(self, amount: int) -> int:
        """Take money."""
        return self.balance - amount

    @classmethod
    def double(cls, amount: int) -> int:
        """Double it."""
        return amount * 2

    async def __call__(self, amount: int) -> int:
        """Multiply it."""
        return self.balance * amount


def charge(tenant: str, amount: int, currency: str = "CNY") -> str:
    """Charge a card."""
    return f"{tenant} {amount} {currency}"


def traced(fn: Callable) -> Callable:
    @functools.wraps(fn)
    def wrapper(*args, **kwargs):
        return fn(*args, **kwargs)

    return wrapper


@traced
async def refund(amount: int) -> int:
    """Give it back."""
    return -amount


@pytest.mark.parametrize(
    ("given", "name", "description", "text"),
    [
        (Account(10).deposit, "deposit", "Add money.", "13"),
        (Account(10).take, "withdraw", "Take money.", "7"),
        (Account(20).take, "withdraw", "Take money.", "17"),
        (Account.double, "double", "Double it.", "6"),
        (Account(10), "Account", "Multiply it.", "30"),
        (functools.partial(charge, "acme", currency="EUR"), "charge", "Charge a card.", "acme 3 EUR"),
        (functools.partial(charge, tenant="acme", currency="EUR"), "charge", "Charge a card.", "acme 3 EUR"),
        (traced(functools.partial(charge, tenant="acme", currency="EUR")), "charge", "Charge a card.", "acme 3 EUR"),
        (refund, "refund", "Give it back.", "-3"),
    ],
)
async def test_methods_partials_and_wrapped_functions_are_tools(given, name, description, text):
    spec = await spec_of(given)
    assert (spec.name, spec.description, list(spec.schema["properties"])) == (name, description, ["amount"])
    assert (await result_of(given, {"amount": 3})).text == text


async def test_the_model_cannot_override_what_a_partial_binds():
    result = await result_of(functools.partial(charge, tenant="acme"), {"amount": 3, "tenant": "other"})
    assert result.is_error and "tenant" in result.text


async def test_a_partial_of_a_decorated_tool_does_not_lose_its_confirmation():
    try:
        bound = tool(functools.partial(tool(charge, confirm=True), "acme"), name="charge")
    except UsageError:
        return
    assert bound.confirm is True


@pytest.mark.parametrize("rewrap", [lambda made: tool(made, name="renamed"), traced], ids=["tool", "decorator"])
async def test_wrapping_a_decorated_tool_does_not_lose_its_confirmation(rewrap):
    try:
        [wrapped] = scripted(tools=[rewrap(tool(charge, confirm=True))]).tools.values()
    except UsageError:
        return
    assert wrapped.confirm is True


def _unannotated(ctx) -> None: ...
def _variadic(*amounts: int) -> None: ...
def _opaque(account: Account) -> None: ...


@pytest.mark.parametrize(
    ("build", "named"),
    [
        (lambda: scripted(tools=[charge, tool(refund, name="charge")]), "two tools named 'charge'"),
        (lambda: scripted(tools=[lambda: None]), "name="),
        (lambda: scripted(tools=["charge"]), "'charge'"),
        (lambda: scripted(tools=[Account]), "Account"),
        (lambda: scripted(tools=[scripted(name="inner")]), "as_tool"),
        (lambda: tool(charge, name="two words"), "two words"),
        (lambda: tool(charge, confirm="yes"), "confirm"),
        (lambda: tool(charge, confrim=True), "confrim"),
        (lambda: tool(charge, confirm=lambda tenant, amount, currency: True), "confirm"),
        (lambda: tool(charge, timeout=0), "timeout"),
        (lambda: tool(charge, timeout="5"), "timeout"),
        (lambda: tool(_unannotated), "Context"),
        (lambda: tool(_variadic), "amounts"),
        (lambda: tool(_opaque), "Account"),
    ],
)
def test_a_mistake_in_a_tool_is_named_when_it_is_built(build, named):
    with pytest.raises(UsageError, match=named):
        build()
