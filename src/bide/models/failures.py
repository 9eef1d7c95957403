"""What went wrong with a request, whether to try again, and how to say so without giving a secret away."""

import math
import re
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import quote

import msgspec

from bide.errors import ContextOverflow, IncompleteReply, ModelError, UnsupportedContent

PROXY_ADVICE = "Check HTTPS_PROXY or HTTP_PROXY and its credentials, or list this host in NO_PROXY."
_BILLING_ADVICE = "Check the account's plan and billing."
_NO_QUOTA = re.compile("insufficient_quota|billing_error|credit balance is too low", re.IGNORECASE)
_BAD_KEY = re.compile("(invalid|incorrect) api.key|api.key.(invalid|not valid|expired)", re.IGNORECASE)
_FINAL_KIND = re.compile(
    "(invalid|unsupported)_.*|.*(image|_mismatch|not_found).*|(authentication|permission)_error|"
    "failed_precondition|permission_denied|unauthenticated",
    re.IGNORECASE,
)
_FILTER_KIND = re.compile(".*policy.*|content_filter|data_?inspection_?failed", re.IGNORECASE)
_FILTER_WORDS = re.compile("violating our usage policy|blocked by content filtering", re.IGNORECASE)
# No code is common to the providers, so an overflow is known by its words.
_OVERFLOW = re.compile(
    "context.(length|window|size).(has been )?exceeded|exceeds? (the )?(available )?context (window|size|limit|length)|"
    "maximum (context|prompt) length|(prompt|input) (is )?too long|input token count.{0,30} exceeds the maximum|"
    "too_many_prompt_tokens|reduce the length of the messages|range of input length|request_too_large",
    re.IGNORECASE,
)
_RATE_LIMIT = re.compile("per.minute|rate.limit", re.IGNORECASE)
_SIGNED_TOKEN = re.compile(r"(?<![\w-])eyJ[\w-]+\.[\w-]+\.[\w-]+")
_SECRET_NAME = re.compile("key|auth|token|secret|sig|cookie", re.IGNORECASE)
_MAX_DETAIL = 1000


class Failure(Exception):
    """One failed attempt. `detail` is another party's text, and may echo a secret. Callers get a `ModelError`."""

    def __init__(
        self,
        summary: str,
        detail: str = "",
        *,
        advice: str = "",
        status: int | None = None,
        retryable: bool = False,
        retry_after: float | None = None,
        kind: type[ModelError] = ModelError,
    ) -> None:
        super().__init__(summary)
        self.kind = kind
        self.detail = detail
        self.advice = advice
        self.status = status
        self.retryable = retryable
        self.retry_after = retry_after

    def describe(self, secrets: Iterable[str]) -> str:
        detail = " ".join(redacted(self.detail, secrets)[:_MAX_DETAIL].split()).rstrip(".")
        advice = self.advice or ("Try again later." if self.retryable else "")
        return f"{f'{self}: {detail}.' if detail else self} {advice}".rstrip()


def redacted(text: str, secrets: Iterable[str]) -> str:
    """The text without the secrets, also as a URL or JSON would spell them, and without any JSON Web Token."""
    spellings = {
        s for secret in secrets for s in (secret, quote(secret, "", errors="replace"), secret.replace("/", "\\/"))
    }
    for secret in sorted(filter(None, spellings), key=len, reverse=True):
        # A short placeholder for a key, such as "x", must not be blanked inside words.
        pattern = re.escape(secret) if len(secret) >= 8 else rf"(?<!\w){re.escape(secret)}(?!\w)"
        text = re.sub(pattern, "***", text)
    return _SIGNED_TOKEN.sub("***", text)


def secrets_in(fields: Mapping[str, str]) -> list[str]:
    """The credentials among some headers or query parameters, without a scheme such as `Bearer`."""
    return [str(value).rpartition(" ")[2] for name, value in fields.items() if _SECRET_NAME.search(name)]


def refused(status: int, headers: Mapping[str, str], body: bytes, key_advice: str, not_found_advice: str) -> Failure:
    """The failure for a response with an error status."""
    try:
        error = _error_object(msgspec.json.decode(body))
    except (ValueError, RecursionError):
        error = {"message": body.decode(errors="replace")}
    if status < 400:
        error = {"message": f"a redirect to {headers.get('location', '').partition('?')[0]}"}
        advice = "Redirects are not followed, as they would take the key along. Correct the base URL."
    elif status in (401, 403) or (status == 400 and _BAD_KEY.search(_message(error))):
        advice = key_advice
    else:
        advice = {404: not_found_advice, 405: not_found_advice, 407: PROXY_ADVICE, 402: _BILLING_ADVICE}.get(status, "")
    retryable = _is_temporary(status)
    advice = advice or ("" if retryable else "Check the model's name, the settings and the messages.")
    failure = _judged(f"HTTP {status}", error, status, status, retryable, advice)
    if failure.kind is ModelError:
        failure.retryable = {"true": True, "false": False}.get(headers.get("x-should-retry", ""), failure.retryable)
    if (wait := _retry_after(headers)) is not None:
        failure.retry_after = wait
    return failure


def reported(body: Any) -> Failure:
    """The failure for an error inside a response that began well."""
    error = _error_object(body)
    kinds = _kinds(error)
    code = next((int(kind) for kind in kinds if re.fullmatch("[45][0-9][0-9]", kind)), 500)
    retryable = _is_temporary(code) and not any(map(_FINAL_KIND.fullmatch, kinds))
    advice = "" if retryable else "The same request would fail again, so change it or the account."
    return _judged("The reply ended in an error", error, 200, code, retryable, advice)


def garbled(detail: str, *, retryable: bool = True) -> Failure:
    """The failure for a reply that is cut short or breaks its protocol."""
    advice = "If this lasts, check that the base URL is that of the model's API."
    return Failure("The reply can't be read", detail, advice=advice, status=200, retryable=retryable)


def unsupported(what: str, advice: str = "Use a model that takes it, or leave it out.") -> Failure:
    """The failure for a block or a setting that a protocol has no room for."""
    return Failure("Its API can't take this", what, advice=advice, kind=UnsupportedContent)


def _judged(summary: str, error: dict[str, Any], status: int, code: int, retryable: bool, advice: str) -> Failure:
    """What the error's own words add to its status. `code` is the status that it has, or would have had."""
    message, kind = _message(error), ModelError
    words = " ".join([*_kinds(error), message])
    if _NO_QUOTA.search(words):
        retryable, advice = False, _BILLING_ADVICE
    elif code != 429 and (any(map(_FILTER_KIND.fullmatch, _kinds(error))) or _FILTER_WORDS.search(message)):
        retryable, kind, advice = False, IncompleteReply, "The provider's content filter stopped it."
    elif code != 429 and _OVERFLOW.search(words) and not _RATE_LIMIT.search(words):
        retryable, kind = False, ContextOverflow
        advice = "Shorten the conversation, lower max_tokens, or use a model with a larger context window."
    wait = _retry_delay(error.get("details"))
    return Failure(summary, message, advice=advice, status=status, retryable=retryable, retry_after=wait, kind=kind)


def _kinds(error: dict[str, Any]) -> list[str]:
    values = map(error.get, ("code", "status_code", "type", "status"))
    return [str(value) for value in values if isinstance(value, str | int)]


def _is_temporary(status: int) -> bool:
    return status in (408, 409, 429) or status >= 500


def _error_object(body: Any) -> dict[str, Any]:
    if isinstance(body, list) and body:
        body = body[0]
    error = (body.get("error") or body) if isinstance(body, dict) else body
    return error if isinstance(error, dict) else {"message": error}


def _message(error: dict[str, Any]) -> str:
    try:
        message = str(
            error.get("message") or error.get("detail") or (any(error.values()) and error) or "no reason given"
        )
        # A gateway's own message says little. That of the provider behind it is in the metadata.
        metadata = error.get("metadata")
        return f"{message} ({metadata['raw']})" if isinstance(metadata, dict) and metadata.get("raw") else message
    except RecursionError:
        return "a reason too deeply nested to show"


def _retry_delay(details: Any) -> float | None:
    """Google puts the wait in the body, as in `"retryDelay": "2.5s"`."""
    for detail in details if isinstance(details, list) else ():
        delay = detail.get("retryDelay") if isinstance(detail, dict) else None
        if isinstance(delay, str) and re.fullmatch(r"[0-9]{1,12}(\.[0-9]+)?s", delay):
            return float(delay[:-1])
    return None


def _retry_after(headers: Mapping[str, str]) -> float | None:
    from email.utils import mktime_tz, parsedate_tz

    for name, per_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        with suppress(ValueError):
            if 0 <= (seconds := float(headers.get(name, "")) / per_second) < math.inf:
                return seconds
    with suppress(ValueError, OverflowError):
        if date := parsedate_tz(headers.get("retry-after", "")):
            return max(0.0, mktime_tz(date) - time.time())
    return None
