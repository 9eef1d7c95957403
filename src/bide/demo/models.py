"""The demo's model: the one that `BIDE_MODEL` names, or else a recording of a real one."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from bide import Message, ModelError, Settings
from bide.demo import ledger
from bide.models import resolve_model
from bide.testing import ScriptedModel

REQUEST = "Buy servers for 25000 yuan."
REJECTION = "The manager declined the purchase."
RECORDING = Path(__file__).with_name("recording.json")


class Exchange(msgspec.Struct):
    conversation: list[str]
    reply: Message


class Recording(msgspec.Struct):
    model: str
    licence: str
    exchanges: list[Exchange]

    @classmethod
    def load(cls) -> "Recording":
        return msgspec.json.decode(RECORDING.read_bytes(), type=cls)

    def reply_to(self, messages: Sequence[Message]) -> Message | None:
        conversation = [message.text for message in messages]
        return next((each.reply for each in self.exchanges if each.conversation == conversation), None)


def settings_for(model: str) -> Settings | None:
    """A small model is reliable only without sampling. OpenAI's reasoning models refuse a temperature."""
    return None if re.search(r"[:/#](gpt-[5-9]|o\d)", model) else Settings(temperature=0, max_tokens=2000)


class DemoModel:
    """Notes each call in the ledger, and passes it on."""

    def __init__(self, agent: str) -> None:
        self._agent, self._name = agent, os.environ.get("BIDE_MODEL", "")
        self._real = resolve_model(self._name) if self._name else None

    async def generate(self, messages: Sequence[Message], *, tools: Any = (), settings: Any = None) -> Message:
        async with self.stream(messages, tools=tools) as stream:
            reply: Message = await stream.reply()
        return reply

    def stream(self, messages: Sequence[Message], *, tools: Any = (), settings: Any = None) -> Any:
        turn = 1 + sum(message.role == "assistant" for message in messages)
        ledger.append(f"model call {turn} of the {self._agent}")
        model: Any = self._real or ScriptedModel(
            Recording.load().reply_to(messages) or ModelError("The recording has no reply to this. Set BIDE_MODEL.")
        )
        return model.stream(messages, tools=tools, settings=settings_for(self._name))
