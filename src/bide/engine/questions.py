"""Pausing for a person: asking, checking the answer, and deciding about an effect that may have happened."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NoReturn, TypeVar

import msgspec
from msgspec import Raw

from bide.engine.execution import Pause
from bide.engine.journal import Question, Step
from bide.engine.records import NULL, Asked, Attempted, Suspended, now
from bide.engine.scope import Paused, Scope
from bide.errors import InvalidAnswer, OutcomeUnknown, Rejected, UnstorableValue
from bide.interrupts import Approve, Decision, InterruptKind, Outcome, Reject, Rerun
from bide.schemas import schema_problem, to_json
from bide.values import PLAIN, Codec, decode, describe, encode, scrub, text_of

T = TypeVar("T")
decode_decision: Callable[[Raw], Decision] = msgspec.json.Decoder(Decision).decode


def ask(
    scope: Scope,
    key: str,
    kind: InterruptKind,
    info: Any,
    schema: Callable[[], dict[str, Any]],
    accept: Callable[[Raw], T],
    digest: str = "",
    ttl: float | None = None,
) -> T:
    """Return what `accept` makes of the answer, or pause. If it raises `ValueError`, the question opens again.

    An answer is to the question that was shown: if the `digest` has changed since, this is a new question.
    """
    question, refusal = scope.step.questions.get(key), None
    if question and (answer := question.answer) is not None:
        if question.asked.digest != digest and not scope.replaying:
            question, refusal = None, "The question changed after it was answered. If it varies, build it in a step."
        else:
            try:
                return accept(answer)
            except ValueError as error:
                refusal = describe(error)
    if question is None or refusal is not None:
        id = question.asked.id if question else secrets.token_hex(5)
        shown = Raw(dump_data(info, "The interrupt's info")), Raw(encode(schema())), Raw(encode(scope.args))
        expires = question.asked.expires if question else None if ttl is None else now() + round(ttl * 1000)
        scope.execution.journal.add(Asked(scope.step.id, now(), key, id, kind, *shown, refusal, digest, expires))
    raise scope.pause(Paused.FOR_ANSWER)


def dump_data(value: Any, name: str) -> bytes:
    """For what is shown to people and never read back: any value with a JSON form will do."""
    return PLAIN.dump(value, name) if value is None or type(value) is str else to_json(value, name)


def check_answer(question: Question, answer: Any) -> Raw:
    """The answer as it is stored, if it fits the kind and the schema that the question was asked with."""
    asked = question.asked
    what = f"The answer to interrupt {asked.id}"
    if asked.kind == "confirm" and isinstance(answer, bool):
        answer = Approve() if answer else Reject()
    match asked.kind, answer:
        case "input", _ if not isinstance(answer, Decision):
            return Raw(_fitting(answer, asked, what))
        case "confirm", Approve(args=args) if args is not None:
            return Raw(encode(Approve(decode(_fitting(args, asked, what)))))
        case "unknown_outcome", Outcome(value=value):
            return Raw(encode(Outcome(Raw(_fitting(value, asked, what)))))
        case "confirm" | "unknown_outcome", Reject(reason=str(reason)):
            return Raw(encode(Reject(scrub(reason))))
        case ("confirm", Approve()) | ("unknown_outcome", Rerun()):
            return Raw(encode(answer))
    wanted = {
        "confirm": "Approve(), Approve(args={...}), Reject('why'), True or False",
        "unknown_outcome": "Rerun(), Outcome(value) or Reject('why')",
        "input": "a value of the type that was asked for",
    }
    raise InvalidAnswer(f"{what} must be {wanted[asked.kind]}, not {answer!r:.100}.")


def _fitting(value: Any, asked: Asked, what: str) -> bytes:
    raw = to_json(value, what, InvalidAnswer)
    if problem := schema_problem(decode(asked.schema), decode(raw)):
        raise InvalidAnswer(f"{what} doesn't fit its schema: {problem}")
    return raw


def known_outcome(scope: Scope, codec: Codec, idempotent: bool) -> Outcome | None:
    """Settle an earlier attempt that never reported back. None means that the effect is to be attempted."""
    step = scope.step
    step.executed, step.idempotent = True, idempotent
    if step.in_doubt and (not idempotent or was_doubted(step)):
        return _ask_outcome(scope, codec, f"{step.name} started but never finished, so it may have taken effect.")
    return None


async def attempt(scope: Scope, effect: Callable[[], Awaitable[T]], codec: Codec, args: Raw = NULL) -> T:
    """Run something that may have an effect, once the store knows that it is starting."""
    journal, step = scope.execution.journal, scope.step
    was_cut_off, scope.attempting = step.in_doubt, True
    journal.add(Attempted(step.id, args))
    try:
        await scope.execution.checkpoint()
        if scope.execution.cancelled:
            raise asyncio.CancelledError
    except BaseException:
        journal.add(Suspended(step.id, False))  # It never began.
        raise

    async def effect_and_its_writes() -> T:
        value = await effect()
        if not was_cut_off:  # A new attempt may well find that its work is done.
            scope.check_nothing_skipped()
        try:
            scope.save_state(final=True)
        except UnstorableValue as error:
            raise OutcomeUnknown(f"{error} {step.name} did run: answer with its Outcome.") from error
        return value

    try:
        return await scope.settle(effect_and_its_writes())
    except Pause:
        step.in_doubt = False  # It unwound by itself, which the scope goes on to record.
        raise
    except asyncio.CancelledError:
        step.ask_outcome = partial(_ask_anew, scope, codec, f"{step.name} was cut off, so it may have taken effect.")
        raise
    except (OutcomeUnknown, ExceptionGroup) as error:
        doubt: Exception | None = error.subgroup(OutcomeUnknown) if isinstance(error, ExceptionGroup) else error
        while isinstance(doubt, ExceptionGroup):
            doubt = doubt.exceptions[0]
        if doubt is None:
            raise
        _ask_anew(scope, codec, text_of(doubt) or f"{step.name} may have taken effect.")


def put_in_doubt(scope: Scope, codec: Codec, info: str) -> NoReturn:
    """Ask about a step that was left with effects under way, which no replay may be there to ask about."""
    scope.execution.journal.add(Attempted(scope.step.id, NULL))
    _ask_anew(scope, codec, info)


def _ask_anew(scope: Scope, codec: Codec, info: str) -> NoReturn:
    _ask_outcome(scope, codec, info)
    raise AssertionError("each attempt has a question of its own")


def was_doubted(step: Step) -> bool:
    """Whether a person has been asked about its latest attempt."""
    return _doubt_key(step) in step.questions


def _doubt_key(step: Step) -> str:
    return f"?outcome:{step.attempts}"


def _ask_outcome(scope: Scope, codec: Codec, info: str) -> Outcome | None:
    def accept(raw: Raw) -> Outcome | None:
        match decode_decision(raw):
            case Outcome(value=value):
                return Outcome(codec.load(encode(value)))
            case Reject(reason=reason):
                raise Rejected(reason)
        return None

    return ask(scope, _doubt_key(scope.step), "unknown_outcome", info, codec.schema, accept)
