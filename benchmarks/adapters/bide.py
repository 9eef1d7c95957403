from collections.abc import Awaitable, Callable

from bide import Agent, Runner
from bide.models import OpenAIChat

from . import INSTRUCTIONS, Node, Run, Shape, Spec

DURABLE = True


async def build(spec: Spec) -> Run:
    model = OpenAIChat(spec.model, base_url=spec.url, api_key="unused")
    agent = Agent("bench", model=model, instruction=INSTRUCTIONS, tools=[spec.tool], max_turns=spec.max_turns)
    runner = Runner(agent, store=f"sqlite:///{spec.db}" if spec.db else "memory", stream=bool(spec.on_text))

    async def run(prompt: str) -> str:
        started = runner.run(prompt)
        if spec.on_text:
            async for event in started:
                if event.type == "text_delta":
                    spec.on_text(event.text)
        return (await started).output

    return run


def graph(shape: Shape, nodes: list[Node]) -> Callable[[], Awaitable[object]]:
    from bide.compose import END, START, Graph  # Here, so that `cold` imports only what an agent needs.

    def passing_on(node: Node) -> Callable[[dict[str, int]], Awaitable[dict[str, int]]]:
        async def step(value: dict[str, int]) -> dict[str, int]:
            await node()
            return value

        return step

    builder, names = Graph("bench"), [f"n{index}" for index in range(len(nodes))]
    for name, node in zip(names, nodes, strict=True):
        builder.add_node(name, passing_on(node))
    for line in [names] if shape == "line" else [[name] for name in names]:
        for source, target in zip([START, *line], [*line, END], strict=True):
            builder.add_edge(source, target)
    flow = builder.compile()
    return lambda: flow.invoke({})
