"""Whatever bytes come, each protocol's decoder gives a reply that can be used, or a `ModelError`."""

import json
import os
import random
import re
import tracemalloc

import msgspec
import pytest

from bide.errors import ModelError
from bide.events import TextDelta
from bide.messages import Message, ToolCall, Usage
from tests.mock_server import Raw
from tests.models.protocols import ARGUMENTS, PROTOCOLS, REASONING, TEXT, hello, model_for, sample
from tests.models.support import HI, ask, read_in_pieces, recording, recording_names, streamed

EFFORT = int(os.environ.get("BIDE_FUZZ", "1"))
"""Multiplies the number of cases."""
ODD_VALUES = [
    *(
        "null",
        "true",
        "0",
        "-1",
        "1.5",
        "1e999",
        str(2**31),
        str(2**64),
        "9" * 400,
        "[]",
        "{}",
        "[null]",
        "[[]]",
        "[{}]",
    ),
    *('""', '"x"', '"{"', '"\\u0000"', '"\\ud800"', '"\\udc00x"', '["x"]', '{"type": 1}', '{"type": "x"}', '{"": []}'),
    *("[" * depth + "]" * depth for depth in (150, 600, 900, 20_000)),
    *('{"a":' * depth + "1" + "}" * depth for depth in (150, 600, 900, 20_000)),
]
each_protocol = pytest.mark.parametrize("protocol", PROTOCOLS)
whole_or_streamed = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


async def outcome(mock, model, stream, body, then="end"):
    mock.replies.clear()
    mock.requests.clear()
    mock.add(Raw(body, then=then))
    try:
        return await ask(model, stream)
    except ModelError:
        return None


def essence(reply):
    """Counts and sources may follow the end of the answer, so a cut can lose them."""
    return reply.text, reply.reasoning, reply.tool_calls, reply.finish_reason


async def assert_cuts_are_noticed(mock, protocol, stream, body, lengths):
    model = model_for(protocol, mock.origin)
    right = await outcome(mock, model, stream, body)
    for number, length in enumerate(lengths):
        reply = await outcome(mock, model, stream, body[:length], "end" if number % 4 else "cut")
        assert reply is None or essence(reply) == essence(right), body[:length][-200:]


def cuts(body):
    """At each event: inside its field's name, a character and its JSON, and before, inside and after its line ends."""
    for match in re.finditer(rb"[^\r\n]+", body):
        start, end = match.span()
        inside_a_character = re.search(rb"[\x80-\xbf]", match[0])
        yield from (start, start + 3, start + 6, (start + end) // 2, end - 1, end, end + 1)
        yield from [start + inside_a_character.start()] if inside_a_character else []


def garble(body, rng):
    lines = [line for line in body.splitlines() if line.startswith(b"data:")]
    events = [line[5:] for line in lines] or [body]
    for _ in range(rng.choice([1, 1, 2, 3])):
        i, j = rng.randrange(len(events)), rng.randrange(len(events))
        match rng.choice(["flip", "drop", "repeat", "reorder"] + ["swap"] * 6):
            case "flip" if events[i]:
                at = rng.randrange(len(events[i]))
                events[i] = events[i][:at] + rng.randbytes(1) + events[i][at + 1 :]
            case "drop" if len(events) > 1:
                del events[i]
            case "repeat":
                events.insert(j, events[i])
            case "reorder":
                events.insert(j, events.pop(i))
            case _:
                events[i] = swap_a_value(events[i], rng)
    return b"".join(b"data:%b\n\n" % data for data in events) if lines else b"".join(events)


def swap_a_value(data, rng):
    """Takes one value out, or puts an odd one or another of the event's own in its place."""
    try:
        root = [json.loads(data)]
        places = list(places_in(root))
        holder, key = rng.choice(places)
        other_holder, other_key = rng.choice(places)
        odd = rng.choice([*ODD_VALUES, *[json.dumps(other_holder[other_key])] * 4])
        holder[key] = "<odd>"
        if holder is not root and rng.random() < 0.15:
            del holder[key]
        return json.dumps(root[0]).replace('"<odd>"', odd).encode()
    except (ValueError, RecursionError):
        return data


def places_in(holder):
    for key in holder if isinstance(holder, dict) else range(len(holder)):
        yield holder, key
        if isinstance(holder[key], dict | list):
            yield from places_in(holder[key])


async def assert_garbling_is_survived(mock, protocol, stream, body, seeds):
    model = model_for(protocol, mock.origin)
    mock.default = hello
    for seed in seeds:
        try:
            if reply := await outcome(mock, model, stream, garble(body, random.Random(seed))):
                await assert_usable(model, reply)
        except Exception as error:
            error.add_note(f"The seed was {seed!r}.")
            raise


async def assert_usable(model, reply):
    stored = msgspec.json.decode(msgspec.json.encode(reply), type=Message)
    assert stored == reply
    assert reply.finish_reason
    history = [*HI, stored, *(Message.tool(call, "Done") for call in stored.tool_calls), *HI]
    try:
        assert (await model.generate(history)).text == "Hello"
    except ModelError as error:
        # Media whose type was garbled can't go back, and that is said.
        assert stored.media and "can't take" in str(error), error


@each_protocol
@whole_or_streamed
@pytest.mark.parametrize("most_bytes", [1, 5, 10_000])
async def test_a_reply_is_the_same_however_its_bytes_are_split(mock, monkeypatch, protocol, stream, most_bytes):
    read_in_pieces(monkeypatch, most_bytes, protocol)
    mock.add(Raw(sample(protocol, stream)), hello)
    model = model_for(protocol, mock.origin)
    reply = await ask(model, stream)
    [call] = reply.tool_calls
    assert (reply.text, reply.reasoning, reply.finish_reason) == (TEXT, REASONING, "tool_calls")
    assert ToolCall(call.name, call.arguments, call.id) == ToolCall("buy", ARGUMENTS, "c1")
    assert Usage(reply.usage.input_tokens, reply.usage.output_tokens) == Usage(10, 5)
    await assert_usable(model, reply)


@each_protocol
@whole_or_streamed
async def test_a_cut_gives_the_right_reply_or_an_error(mock, protocol, stream):
    body = "".join(sample(protocol, stream)).encode()
    await assert_cuts_are_noticed(mock, protocol, stream, body, cuts(body))


@each_protocol
@whole_or_streamed
async def test_garbling_gives_a_usable_reply_or_an_error(mock, protocol, stream):
    body = "".join(sample(protocol, stream)).encode()
    await assert_garbling_is_survived(mock, protocol, stream, body, range(120 * EFFORT))


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_recordings_survive_cuts_and_garbling(mock, protocol):
    for name in recording_names(protocol):
        recorded, response = recording(protocol, name)
        body, stream = response.body.encode(), recorded["stream"]
        if response.status != 200:
            continue
        if "error" not in recorded["expected"]:
            lengths = list(cuts(body))
            lengths = random.Random(name).choices(lengths, k=3 * EFFORT) + lengths[-14::3]
            await assert_cuts_are_noticed(mock, protocol, stream, body, lengths)
        await assert_garbling_is_survived(mock, protocol, stream, body, [f"{name} {n}" for n in range(4 * EFFORT)])


@each_protocol
async def test_a_huge_index_takes_no_memory(mock, protocol):
    body = "".join(sample(protocol, stream=True))
    model = model_for(protocol, mock.origin)
    assert await outcome(mock, model, True, body)
    tracemalloc.start()
    try:
        for index in re.finditer(r'(?i)(?:index": |indices": \[)(\d+)', body):
            await outcome(mock, model, True, f"{body[: index.start(1)]}{10**8}{body[index.end(1) :]}")
        assert tracemalloc.get_traced_memory()[1] < 20_000_000
    finally:
        tracemalloc.stop()


@each_protocol
@pytest.mark.parametrize(
    ("pieces", "expected"),
    [
        ((r"Tea \ud83c", r"\udf75 now"), "Tea 🍵 now"),
        ((r"Tea \uD83C", r"\uDF75"), "Tea 🍵"),
        ((r"\ud83c\udf75 \ud83c", r"\udf75"), "🍵 🍵"),
        ((r"a\ud83cb", r"\udf75c"), "a\ufffdb\ufffdc"),
        ((r"\\ud83c", r"\\\ud83c\udf75"), r"\ud83c\🍵"),
    ],
)
async def test_halves_of_an_escaped_character_are_joined_or_replaced(mock, protocol, pieces, expected):
    body = "".join(sample(protocol, True, ("<first>", "<second>")))
    mock.add(Raw(body.replace("<first>", pieces[0]).replace("<second>", pieces[1])))
    deltas, reply = await streamed(model_for(protocol, mock.origin))
    assert reply.text == "".join(delta.text for delta in deltas if isinstance(delta, TextDelta)) == expected
