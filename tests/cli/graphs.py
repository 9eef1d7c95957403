"""The graphs that the command line's tests run."""

from dataclasses import dataclass

from bide.compose import END, START, Ask, Chain, Graph, Map
from bide.templates import PromptTemplate


@dataclass
class Order:
    item: str
    amount: int


def price(order: Order) -> Order:
    return order


def pay(order: Order) -> str:
    return f"Paid {order.amount} for {order.item}."


async def halve(number: int) -> int:
    if number % 2:
        raise ValueError(f"{number} is odd")
    return number // 2


graph = Graph("orders").add_node("price", price).add_node("pay", pay, pause_before=True)
graph.add_edge(START, "price").add_edge("pay", END)
graph.add_branch("price", lambda order: "large" if order.amount else "free", {"large": "pay", "free": END})

writer = Chain("writer").append(PromptTemplate("Say {what}")).append("openai:mock").compile()
reviewed = Chain("reviewed").append("openai:mock", pause_after=True).compile()
both = Chain("both").parallel({"a": "openai:mock", "b": "openai:mock"}).compile()
batch = Chain("batch").append(Map(halve, on_error="collect")).compile()
gated = Chain("gated").append(Map(halve), pause_before=True).compile()
nested = Chain("nested").append(Map(Chain("rows").append(Map(halve)))).compile()
asking = Chain("asking").append(Ask("How many?", int)).append(halve).compile()
echo = Chain("echo").append(lambda value: [value]).compile()
