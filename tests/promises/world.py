"""What lies outside a run and survives its crashes: the effects it had, and the person who answers it."""

import asyncio
import hashlib
import random
import threading
from collections import Counter
from typing import Any

from bide import Approve, Interrupt, Message, Outcome, Reject, Rerun
from tests.support import Crash

TAG_LENGTH = 12


class Flaky(Exception):
    """Fails the run, but only the first time."""


def fingerprint(*parts: Any) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=TAG_LENGTH // 2).hexdigest()


def text_of(value: Any) -> str:
    """The same for a value that passes between nodes as for its JSON."""
    if isinstance(value, dict) and "role" in value:
        return "".join(block["text"] for block in value["content"])
    if isinstance(value, list | dict):
        return fingerprint(*map(text_of, value.values() if isinstance(value, dict) else value))
    if isinstance(value, Exception):
        return f"{type(value).__name__}: {value}"
    return value.text if isinstance(value, Message) else str(value)


class World:
    """Each model call, tool call, step and question has a tag, which is the same in every run of one tree."""

    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)
        self.dead = False  # The process that runs the tree has crashed.
        self.calls: Counter[str] = Counter()
        self.finished: set[str] = set()  # The calls whose end has been seen in the store.
        self.effects: dict[str, Any] = {}
        self.answered: set[str] = set()
        self.kinds: dict[str, str] = {}  # Of the agents and nodes, by name.
        self.features: set[str] = set()  # What the run really did, of all that a tree can do.
        self.problems: list[str] = []  # Not raised, because the tool or agent around them might catch that.
        self._keys: dict[str, str] = {}
        self._stumbled: set[str] = set()
        self._lock = threading.RLock()

    async def take_time(self) -> None:
        """Let other branches overtake this one."""
        for _ in range(self.random.choice((0, 0, 1, 2, 5))):
            await asyncio.sleep(0)

    def die(self) -> None:
        with self._lock:
            self.dead = True

    def call(self, tag: str) -> None:
        with self._lock:
            if self.dead:
                raise Crash
            if tag in self.finished:
                self.problems.append(f"{tag} had finished, and ran again")
            self.calls[tag] += 1

    def effect(self, tag: str, value: Any, key: str, idempotent: bool) -> Any:
        with self._lock:
            self.call(tag)
            if tag in self.effects and not idempotent:
                self.problems.append(f"{tag} took effect twice")
            if self._keys.setdefault(tag, key) != key:
                self.problems.append(f"{tag} got another idempotency key")
            self.effects[tag] = value
        return value

    def stumble(self, tag: str) -> None:
        if tag not in self._stumbled and not self.dead:
            self._stumbled.add(tag)
            raise Flaky(tag)

    def answer(self, interrupt: Interrupt) -> Any:
        """The truth about an unknown outcome, and otherwise an answer that depends only on the question."""
        tag = tag_of(interrupt)
        answer: Any
        if interrupt.kind == "input":
            answer = fingerprint(tag)
        elif interrupt.kind == "confirm":
            if interrupt.tool:
                choices = [Approve(), Approve(), Approve({"tag": tag, "amount": 2})]
                choices += [Reject("Too much.")] * (interrupt.call_id == tag)  # It would fail a node.
            else:
                self.features.add(f"pause {interrupt.info.split()[1]}")
                choices = [
                    Approve(),
                    *[Approve({"value": fingerprint(tag)})] * isinstance(interrupt.args["value"], str),
                ]
            answer = choices[int(fingerprint(tag), 16) % len(choices)]
        else:
            answer = Outcome(self.effects[tag]) if tag in self.effects else Rerun()
        self.features.add(type(answer).__name__)
        return answer


def tag_of(interrupt: Interrupt) -> str:
    if interrupt.kind == "input":
        return interrupt.info
    if interrupt.tool:
        return interrupt.args["tag"]
    if interrupt.kind == "confirm":
        return fingerprint(interrupt.info, interrupt.args)
    name = interrupt.address.rpartition("/")[2].rpartition(":")[0]
    return fingerprint(name, text_of(interrupt.args["value"])) if interrupt.args else name
