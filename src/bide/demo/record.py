"""Record the demo again, approved and rejected: `python -m bide.demo.record MODEL NAME LICENCE`."""

import sys
from collections.abc import Sequence
from typing import Any

import msgspec

from bide import Approve, Message, Reject, Runner
from bide.demo import purchase
from bide.demo.models import RECORDING, REJECTION, REQUEST, Exchange, Recording, settings_for
from bide.models import resolve_model


def record(model: str, name: str, licence: str) -> bytes:
    recording, real = Recording(name, licence, []), resolve_model(model)

    class Recorder:
        async def generate(self, messages: Sequence[Message], *, tools: Any = (), settings: Any = None) -> Message:
            if not (reply := recording.reply_to(messages)):  # Both paths share their start.
                reply = await real.generate(messages, tools=tools, settings=settings_for(model))
                recording.exchanges.append(Exchange([message.text for message in messages], reply))
            return reply

    purchase.assessor.model = purchase.approver.model = Recorder()
    runner = Runner(purchase.agent, store="memory")
    for answer in Approve(), Reject(REJECTION):
        result = runner.run_sync(REQUEST)
        if len(result.interrupts) == 1:
            result = runner.resume_sync(result.run_id, {result.interrupts[0].id: answer})
        called = [call.name for message in result.messages for call in message.tool_calls]
        if result.status != "completed" or called != ["assess_risk", "submit_purchase"]:
            sys.exit(f"The model called {called}, not each tool once, so the recording is unchanged.")
    return msgspec.json.format(msgspec.json.encode(recording)) + b"\n"


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    RECORDING.write_bytes(record(*sys.argv[1:]))
