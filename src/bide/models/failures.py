"""What went wrong with a request, whether to try again, and how to say so without giving a secret away."""

import re
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import msgspec

from bide.errors import ModelError, UnsupportedContent

PROXY_ADVICE = "Check HTTPS_PROXY or HTTP_PROXY and its credentials, or list this host in NO_PROXY."
_NO_QUOTA = "insufficient_quota"
_FINAL_KINDS = (_NO_QUOTA, "invalid_request_error", "authentication_error", "permission_error", "not_found_error")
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
        detail = self.detail
        for secret in sorted(filter(None, secrets), key=len, reverse=True):
            # A short placeholder for a key, such as "x", must not be blanked inside words.
            pattern = re.escape(secret) if len(secret) >= 8 else rf"(?<!\w){re.escape(secret)}(?!\w)"
            detail = re.sub(pattern, "***", detail)
        detail = " ".join(detail[:_MAX_DETAIL].split()).rstrip(".")
        advice = self.advice or ("Try again later." if self.retryable else "")
        return f"{f'{self}: {detail}.' if detail else self} {advice}".rstrip()


def secrets_in(fields: Mapping[str, str]) -> list[str]:
    """The credentials among some headers or query parameters, without a scheme such as `Bearer`."""
    return [str(value).rpartition(" ")[2] for name, value in fields.items() if _SECRET_NAME.search(name)]


def refused(status: int, headers: Mapping[str, str], body: bytes, key_advice: str) -> Failure:
    """The failure for a response with an error status."""
    try:
        error = _error_object(msgspec.json.decode(body))
    except (ValueError, RecursionError):
        error = {"message": body.decode(errors="replace")}
    retryable = _is_temporary(status)
    advice = "" if retryable else "Check the model's name, the settings and the messages."
    if _NO_QUOTA in (error.get("code"), error.get("type")) or status == 402:
        retryable, advice = False, "Check the account's plan and billing."
    elif status in (401, 403):
        advice = key_advice
    elif status in (404, 405):
        advice = "Check the model's name and the base URL, which often ends in /v1."
    elif status == 407:
        advice = PROXY_ADVICE
    elif status < 400:
        error = {"message": f"a redirect to {headers.get('location', '').partition('?')[0]}"}
        advice = "Redirects are not followed, as they would take the key along. Correct the base URL."
    return Failure(
        f"HTTP {status}",
        _message(error) or "no reason given",
        advice=advice,
        status=status,
        retryable={"true": True, "false": False}.get(headers.get("x-should-retry", ""), retryable),
        retry_after=_retry_after(headers),
    )


def reported(body: Any) -> Failure:
    """The failure for an error inside a response that began well."""
    error = _error_object(body)
    retryable = error.get("code") not in _FINAL_KINDS and error.get("type") not in _FINAL_KINDS
    for code in (error.get("code"), error.get("status_code")):
        if re.fullmatch(r"[45]\d\d", str(code)):
            retryable = retryable and _is_temporary(int(str(code)))
    advice = "" if retryable else "The same request would fail again, so change it or the account."
    return Failure("The reply ended in an error", _message(error), advice=advice, status=200, retryable=retryable)


def garbled(detail: str, *, retryable: bool = True) -> Failure:
    """The failure for a reply that is cut short or breaks its protocol."""
    advice = "If this lasts, check that the base URL is that of the model's API."
    return Failure("The reply can't be read", detail, advice=advice, status=200, retryable=retryable)


def unsupported(what: str, advice: str = "Use a model that takes it, or leave it out.") -> Failure:
    """The failure for a block or a setting that a protocol has no room for."""
    return Failure("Its API can't take this", what, advice=advice, kind=UnsupportedContent)


def _is_temporary(status: int) -> bool:
    return status in (408, 409, 429) or status >= 500


def _error_object(body: Any) -> dict[str, Any]:
    if isinstance(body, list) and body:
        body = body[0]
    error = (body.get("error") or body) if isinstance(body, dict) else body
    return error if isinstance(error, dict) else {"message": error}


def _message(error: dict[str, Any]) -> str:
    message = str(error.get("message") or error.get("detail") or error or "")
    # A gateway's own message says little. That of the provider behind it is in the metadata.
    metadata = error.get("metadata")
    return f"{message} ({metadata['raw']})" if isinstance(metadata, dict) and metadata.get("raw") else message


def _retry_after(headers: Mapping[str, str]) -> float | None:
    from email.utils import mktime_tz, parsedate_tz

    for name, per_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        with suppress(ValueError):
            if (seconds := float(headers.get(name, "")) / per_second) >= 0:
                return seconds
    with suppress(ValueError, OverflowError):
        if date := parsedate_tz(headers.get("retry-after", "")):
            return max(0.0, mktime_tz(date) - time.time())
    return None
