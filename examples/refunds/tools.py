"""All that the YAML files beside this one may name."""

from bide import Context, ToolCall


def find_order(number: int) -> dict[str, object]:
    """Look up an order."""
    return {"number": number, "item": "kettle", "price": 49}


def refund(number: int, amount: float) -> str:
    """Pay an amount back for an order."""
    return f"Refunded {amount:g} for order {number}."


def cap_refunds(ctx: Context, call: ToolCall) -> str | None:
    if call.name == "refund" and float(call.arguments.get("amount", 0)) > 500:
        return "Refunds over 500 need a written claim."
    return None
