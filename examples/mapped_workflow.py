"""Each node says which fields it needs, and the workflow runs it once they are there."""

import os
import sys
from dataclasses import dataclass

from bide import Runner
from bide.compose import START, Chain, From, Workflow
from bide.templates import PromptTemplate

MODEL = os.environ.get("BIDE_MODEL") or sys.exit("Set BIDE_MODEL to a model, such as openai:gpt-5.")


@dataclass
class Order:
    customer: str
    product: str
    count: int


@dataclass
class Line:
    count: int
    price: float


def total(line: Line) -> float:
    return line.count * line.price


thank = Chain("thank").append(PromptTemplate("In one sentence, thank {name} for buying {what}.")).append(MODEL)

workflow = Workflow("receipt", input_type=Order)
workflow.add_node("total", total, {"count": From(START, "count"), "price": 4.5})
workflow.add_node("thank", thank, {"name": From(START, "customer"), "what": From(START, "product")})
workflow.set_output({"due": From("total"), "note": From("thank", extract=lambda reply: reply.text)})
flow = workflow.compile()

if __name__ == "__main__":
    print(Runner(flow).run_sync(Order("Mei", "oolong tea", 3)).output)
