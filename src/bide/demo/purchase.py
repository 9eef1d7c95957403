"""One agent rates a purchase and another submits it. Over 5,000 yuan, that needs a person."""

from bide import Agent, Context, SequentialAgent, tool
from bide.demo import ledger
from bide.demo.models import DemoModel


def assess_risk(amount: float, ctx: Context) -> str:
    """Rate the risk of a purchase, from its total amount in yuan."""
    ledger.append("tool assess_risk", ctx.idempotency_key)
    risk = "high" if amount > 10_000 else "medium" if amount > 5_000 else "low"
    ctx.state.update(amount=amount, risk=risk)
    return f"The risk of spending {amount:,.0f} yuan is {risk}."


# The rule is code, so no model can talk its way past it.
@tool(confirm=lambda args, ctx: max(args["amount"], ctx.state.get("amount", 0)) > 5_000, return_directly=True)
def submit_purchase(item: str, amount: float, ctx: Context) -> str:
    """Submit the purchase of an item for an amount in yuan."""
    if ctx.state.get("submitted"):
        return "It has already been submitted."
    ledger.append("tool submit_purchase", ctx.idempotency_key)
    ctx.state["submitted"] = True
    return f"The purchase of {item} for {amount:,.0f} yuan was submitted."


assessor = Agent(
    "assessor",
    model=DemoModel("assessor"),
    instruction="Call assess_risk for the purchase. Then state the risk in one sentence.",
    tools=[assess_risk],
    max_turns=4,
)
approver = Agent(
    "approver",
    model=DemoModel("approver"),
    instruction="Call submit_purchase for this {risk?} risk purchase. Then say in one sentence what happened.",
    tools=[submit_purchase],
    parallel_tools=False,
    as_context=lambda message: None,  # It needs only the request and the state, not the assessor's messages.
    max_turns=4,
)
agent = SequentialAgent("purchase", [assessor, approver])
