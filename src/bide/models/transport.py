"""Posts a request and hands back the response's bytes. Imported at the first request, since aiohttp loads slowly."""

import asyncio
import base64
import io
import os
import ssl
from collections.abc import AsyncGenerator, Mapping
from contextlib import suppress
from functools import cache
from urllib.request import getproxies, proxy_bypass

import aiohttp
from multidict import CIMultiDict
from yarl import URL

from bide.models.failures import PROXY_ADVICE, Failure, refused, secrets_in
from bide.models.http import Decoder
from bide.models.pool import current_pool
from bide.models.providers import Endpoint, origin
from bide.models.watchdog import Watchdog

_LINGER = 0.25
_MAX_ERROR_BYTES = 2**20
_LARGE_REQUEST_BYTES = 2**19
_CA_VARIABLES = ("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")


class Transport:
    """All that stays the same between one model's requests. It belongs to no event loop."""

    __slots__ = ("_advice", "_base", "_headers", "_max_bytes", "_proxy", "_ssl", "_timeout", "_urls", "secrets")

    def __init__(self, endpoint: Endpoint, headers: Mapping[str, str], connect_timeout: float, max_bytes: int) -> None:
        base = URL(endpoint.base_url)
        self._base = base.with_user(None)
        self._urls: dict[str, URL] = {}
        self._headers = CIMultiDict({"Content-Type": "application/json", "User-Agent": "bide", **headers})
        if base.user or base.password:
            self._headers["Authorization"] = f"Basic {_basic_credentials(base)}"
        self._proxy = _proxy_for(base)
        uses_tls = any(url and url.scheme == "https" for url in (base, self._proxy))
        ca_paths = tuple(os.environ.get(name, "") for name in _CA_VARIABLES)
        self._ssl: ssl.SSLContext | bool = _trusting(ca_paths) if uses_tls and any(ca_paths) else True
        self._timeout = aiohttp.ClientTimeout(connect=connect_timeout)
        self._max_bytes = max_bytes
        source = endpoint.key_source
        unsent = f"No key was sent: {'set' if source.isupper() else 'pass'}"
        self._advice = f"{'Check' if endpoint.key or endpoint.sign_in else unsent} {source}.", endpoint.not_found_advice
        self.secrets = [endpoint.key, *secrets_in(base.query)]
        for url in (base, self._proxy):
            if url and (url.user or url.password):
                self.secrets += [url.password or url.user or "", url.raw_password or "", _basic_credentials(url)]

    async def post(
        self, path: str, body: bytes, extra_headers: Mapping[str, str] | None, decoder: Decoder, watchdog: Watchdog
    ) -> AsyncGenerator[bytes, None]:
        """Yield the response's body as it comes, then `b""`. Closing the generator early closes the connection.

        The caller pauses the watchdog for each chunk that is more than a keep-alive.
        """
        pool = current_pool(_open_session)
        async with pool:
            try:
                async with asyncio.timeout(None) as sending:
                    watchdog.interrupt = lambda: sending.reschedule(0)
                    watchdog.run()
                    response = await self._send(pool.session, path, body, extra_headers)
                watchdog.interrupt = lambda: response.content.set_exception(TimeoutError())
                watchdog.run()
                try:
                    if response.status >= 300:
                        raise refused(response.status, response.headers, await _read_error(response), *self._advice)
                    room = self._max_bytes
                    while chunk := await response.content.readany():
                        if (room := room - len(chunk)) < 0:
                            raise _too_long(response.status, self._max_bytes)
                        yield chunk
                        if decoder.ended:
                            await _linger(response)
                            break
                        watchdog.run()
                finally:
                    # A connection whose response was read to its end is already back in the pool.
                    response.close()
            except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError, ValueError) as error:
                if not decoder.finished:
                    raise self._explain(error, watchdog.seconds) from None
            finally:
                watchdog.stop()
        yield b""

    async def _send(
        self, session: aiohttp.ClientSession, path: str, body: bytes, extra_headers: Mapping[str, str] | None
    ) -> aiohttp.ClientResponse:
        if (url := self._urls.get(path)) is None:
            relative = URL(path)
            url = self._base.with_path(self._base.path.rstrip("/") + relative.path)
            url = self._urls[path] = url.with_query({**self._base.query, **relative.query})
        headers = self._headers
        if extra_headers:
            headers = headers.copy()
            headers.update(extra_headers)
        return await session.post(
            url,
            data=io.BytesIO(body) if len(body) > _LARGE_REQUEST_BYTES else body,
            headers=headers,
            allow_redirects=False,
            proxy=self._proxy,
            ssl=self._ssl,
            timeout=self._timeout,
        )

    def _explain(self, error: Exception, timeout: float) -> Failure:
        detail = str(error) or type(error).__name__
        if isinstance(error, aiohttp.ClientSSLError):
            advice = "Check the base URL. For a private certificate authority, name its file in SSL_CERT_FILE."
            return Failure("No secure connection", detail, advice=advice)
        if isinstance(error, aiohttp.ClientHttpProxyError):
            status, summary = error.status, f"The proxy answered HTTP {error.status}"
            return Failure(summary, error.message, advice=PROXY_ADVICE, status=status, retryable=status >= 500)
        if isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError):
            proxy = f", and the proxy {self._proxy.host}:{self._proxy.port} too" if self._proxy else ""
            advice = f"Check that the base URL is right and its server is up{proxy}."
            detail = "timed out (connect_timeout)" if isinstance(error, TimeoutError) else str(error.os_error)
            return Failure("No connection", detail, advice=advice, retryable=True)
        if isinstance(error, TimeoutError):
            summary = f"The server sent nothing of the reply for {timeout:g} s."
            return Failure(summary, advice="If the model is that slow, raise its timeout.", retryable=True)
        if isinstance(error, ValueError):
            return Failure("The request can't be sent", detail, advice="Check the base URL and extra_headers.")
        return Failure("The connection broke", detail, retryable=True)


class _Response(aiohttp.ClientResponse):
    def close(self) -> None:
        # A polite TLS shutdown would keep the socket open until the busy server answers it.
        if self.connection and self.connection.transport:
            self.connection.transport.abort()
        super().close()


def _open_session() -> aiohttp.ClientSession:
    connector = aiohttp.TCPConnector(limit=0)
    return aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar(), response_class=_Response)


async def _read_error(response: aiohttp.ClientResponse) -> bytes:
    body = bytearray()
    # The status says enough if the body breaks off.
    with suppress(aiohttp.ClientError, TimeoutError):
        while chunk := await response.content.readany():
            body += chunk
            if len(body) > _MAX_ERROR_BYTES:
                raise _too_long(response.status, _MAX_ERROR_BYTES)
    return bytes(body)


async def _linger(response: aiohttp.ClientResponse) -> None:
    """Wait a moment for the end of the response, so that its connection can be used again."""
    if not response.content.is_eof():
        with suppress(aiohttp.ClientError, OSError):
            async with asyncio.timeout(_LINGER):
                await response.content.wait_eof()


def _too_long(status: int, limit: int) -> Failure:
    advice = "Check the base URL, or set max_tokens to stop a model that runs on."
    return Failure(f"The response (HTTP {status}) is longer than {limit:,} bytes.", advice=advice, status=status)


def _basic_credentials(url: URL) -> str:
    return base64.b64encode(f"{url.user or ''}:{url.password or ''}".encode()).decode()


def _proxy_for(url: URL) -> URL | None:
    # aiohttp's own trust_env would do this in a thread on every request, and read .netrc too.
    proxies = getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if not proxy or proxy_bypass(f"{url.host}:{url.port}"):
        return None
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    if origin(proxy) is None:
        variable = f"{url.scheme if url.scheme in proxies else 'all'}_proxy".upper()
        raise Failure(f"{variable} is no http:// or https:// URL. Name an HTTP proxy, or list this host in NO_PROXY.")
    return URL(proxy)


@cache
def _trusting(ca_paths: tuple[str, ...]) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_alpn_protocols(["http/1.1"])
    for paths, variable in dict(zip(ca_paths, _CA_VARIABLES, strict=True)).items():
        for path in filter(None, paths.split(os.pathsep)):
            try:
                is_folder = variable == "SSL_CERT_DIR" or os.path.isdir(path)
                context.load_verify_locations(*((None, path) if is_folder else (path, None)))
            except OSError as error:
                raise Failure(f"{variable} names {path}", str(error), advice="Correct it or unset it.") from None
    return context
