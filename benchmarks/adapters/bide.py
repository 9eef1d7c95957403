from bide import Agent, Runner
from bide.models import OpenAIChat

from . import INSTRUCTIONS, Run, Spec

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
