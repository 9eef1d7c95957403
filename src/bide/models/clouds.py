"""Azure OpenAI and Vertex AI, which host other vendors' models at addresses and with credentials of their own."""

import asyncio
import re
import threading
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future
from typing import Any
from urllib.parse import quote

from bide.errors import UsageError
from bide.functions import in_thread, is_async, resolved
from bide.models.failures import Failure, redacted
from bide.models.providers import Endpoint, Provider, Secret, checked_key, checked_origin, origin, setting

_AZURE_HOST = re.compile(r".+\.(openai|cognitiveservices|services\.ai)\.azure\.(com|us|cn)")
_AZURE_KEYS = {"AZURE_OPENAI_AD_TOKEN": "Authorization", "AZURE_OPENAI_API_KEY": "api-key"}
_GOOGLE_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_GOOGLE_ADVICE = "Run `gcloud auth application-default login`, set GOOGLE_APPLICATION_CREDENTIALS, or pass credentials."
_PUBLISHERS = {"gemini": ("google", "v1beta1"), "anthropic": ("anthropic", "v1")}


class Azure(Provider):
    """Azure OpenAI, for `OpenAIChat` and `OpenAIResponses`. The model's name is that of its deployment.

    Without `token` or the model's `api_key`, it uses AZURE_OPENAI_AD_TOKEN or AZURE_OPENAI_API_KEY.

    Args:
        endpoint: Such as `https://NAME.openai.azure.com`. The default is AZURE_OPENAI_ENDPOINT.
        api_version: A dated one asks for the older API. The default is OPENAI_API_VERSION, or else `"v1"`.
        token: A function, sync or async, that gives a Microsoft Entra ID token. Each request calls it.
    """

    prefix, protocols = "AZURE_OPENAI", ("openai-chat", "openai-responses")

    def __init__(
        self,
        endpoint: str | None = None,
        *,
        api_version: str | None = None,
        token: Callable[[], str | Awaitable[str]] | None = None,
    ) -> None:
        if not (token is None or callable(token)):
            raise UsageError("token must be a function that gives one. A key goes in the model's api_key.")
        self._endpoint, self._api_version, self._token = Secret(endpoint), api_version, Secret(token)

    def locate(self, base_url: str | None, api_key: str | None, protocol: str = "", model: str = "") -> Endpoint:
        configured = setting("AZURE_OPENAI_ENDPOINT")
        if not (url := (base_url or self._endpoint.value or configured).strip()):
            raise Failure("Azure OpenAI needs an endpoint. Set AZURE_OPENAI_ENDPOINT, or pass it to Azure.")
        scheme, host, port = target = checked_origin(url, "Azure's endpoint")
        is_azure = scheme == "https" and bool(_AZURE_HOST.fullmatch(host))
        sign_in = self._sign_in if self._token.value and api_key is None else None
        source = "Azure's token function" if sign_in else "api_key"
        # A key belongs to one resource, so if the environment names that, no other gets it.
        if api_key is None and not sign_in and (target == origin(configured) if configured else is_azure):
            source = next(filter(setting, _AZURE_KEYS), "AZURE_OPENAI_API_KEY")
            api_key = setting(source)
        key = checked_key(api_key or "", source)
        if is_azure and not key and not sign_in:
            advice = "Set AZURE_OPENAI_API_KEY along with AZURE_OPENAI_ENDPOINT, or pass api_key or a token function."
            raise Failure(f"There is no API key for {host}.", advice=advice)
        advice = "Check the deployment's name, the endpoint and the API version."
        url = self._api_url(url, model if protocol == "openai-chat" else "")
        return Endpoint(url, host, port, key, source, advice, _AZURE_KEYS.get(source, "api-key"), sign_in)

    def _api_url(self, endpoint: str, deployment: str) -> str:
        from yarl import URL

        url = URL(endpoint)
        # The portal shows an endpoint with or without a path, and with a version or none.
        root, has_path, below = f"{url.path.rstrip('/')}/".rpartition("/openai/")
        if not has_path:
            root, below = below.rstrip("/"), ""
        implied = "v1" if below.startswith("v1/") else setting("OPENAI_API_VERSION")
        version = self._api_version or url.query.get("api-version") or implied or "v1"
        path = "/v1" if not version[0].isdigit() else f"/deployments/{deployment}" if deployment else ""
        query = {**url.query, "api-version": version}
        if version == "v1":
            del query["api-version"]
        return str(url.with_path(f"{root}/openai{path}").with_query(query))

    async def _sign_in(self) -> Secret[Mapping[str, str]]:
        give: Any = self._token.value
        try:
            token = await resolved(give() if is_async(give) else await in_thread(give, abandon=lambda _: True))
        except Exception as error:
            raise Failure("Azure's token function failed", f"{type(error).__name__}: {error}") from None
        if not isinstance(token, str) or not token.strip():
            raise Failure(f"Azure's token function must give the token as a str, and gave a {type(token).__name__}.")
        return Secret({"Authorization": "Bearer " + checked_key(token, "Azure's token")})


class Vertex(Provider):
    """Vertex AI, for `Gemini` and `Anthropic`. It needs the extra `bide[vertex]`.

    Args:
        project: The default is ANTHROPIC_VERTEX_PROJECT_ID (for Claude), GOOGLE_CLOUD_PROJECT, or the credentials'.
        location: The default is CLOUD_ML_REGION (for Claude), GOOGLE_CLOUD_LOCATION, or `"global"`.
        credentials: From google-auth. The default is Application Default Credentials, which go only to Google, or
            to the server in GOOGLE_VERTEX_BASE_URL or ANTHROPIC_VERTEX_BASE_URL.
    """

    prefix, protocols = "VERTEX", tuple(_PUBLISHERS)

    def __init__(self, project: str | None = None, location: str | None = None, *, credentials: Any = None) -> None:
        if not (credentials is None or hasattr(credentials, "refresh")):
            raise UsageError(f"credentials must be an object from google-auth, not a {type(credentials).__name__}.")
        self._project, self._location, self._has_own_credentials = project, location, credentials is not None
        self._credentials: Secret[Any] = Secret(credentials)
        self._credentials_project: str | None = None
        self._lock = threading.Lock()
        self._refresh: Future[Failure | None] | None = None

    def locate(self, base_url: str | None, api_key: str | None, protocol: str = "", model: str = "") -> Endpoint:
        if api_key is not None:
            raise Failure("Vertex AI takes no api_key. Leave it out, or pass credentials to Vertex.")
        publisher, version = _PUBLISHERS[protocol]
        is_claude = publisher == "anthropic"
        location = self._location or setting("CLOUD_ML_REGION" * is_claude, "GOOGLE_CLOUD_LOCATION") or "global"
        if not re.fullmatch("[a-z0-9-]+", location):
            raise Failure(f"{location!r} is no location of Vertex AI. Write it like us-central1 or global.")
        variable = f"{publisher.upper()}_VERTEX_BASE_URL"
        url = (base_url or setting(variable) or f"https://{_vertex_host(location)}").strip()
        scheme, host, port = target = checked_origin(url, "base_url" if base_url else variable)
        is_meant = (scheme == "https" and host.endswith(".googleapis.com")) or target == origin(setting(variable))
        project = self._project or setting("ANTHROPIC_VERTEX_PROJECT_ID" * is_claude, "GOOGLE_CLOUD_PROJECT")
        project = project or self._credentials_project or ""
        sign_in = self._sign_in if is_meant or self._has_own_credentials else None
        # Until the credentials are loaded, they may yet name one.
        if not project and (not sign_in or self._credentials_project is not None):
            raise Failure("Vertex AI needs a project. Set GOOGLE_CLOUD_PROJECT, or pass it to Vertex.")
        url = f"{url.rstrip('/').removesuffix(f'/{version}')}/{version}"
        url += f"/projects/{quote(project or '-', ':')}/locations/{location}/publishers/{publisher}"
        source = "the Google credentials and their roles in the project" if sign_in else "credentials to Vertex"
        advice = f"Check the model's name, and that the project may use it in the location {location}."
        return Endpoint(url, host, port, "", source, advice, sign_in=sign_in, vertex=True)

    async def _sign_in(self) -> Secret[Mapping[str, str]]:
        # google-auth calls a token invalid some minutes before it expires.
        is_fresh = self._credentials_project is not None and self._credentials.value.valid
        if not is_fresh and (failure := await asyncio.wrap_future(self._refreshing())):
            raise failure
        headers: dict[str, str] = {}
        self._credentials.value.apply(headers)
        return Secret(headers)

    def _refreshing(self) -> "Future[Failure | None]":
        """The one refresh that all callers share, on any event loop. It blocks, so it has a thread."""
        with self._lock:
            if self._refresh is None or self._refresh.done():
                refresh = self._refresh = Future()
                refresh.set_running_or_notify_cancel()  # Now a caller that gives up can't cancel it for the others.
                threading.Thread(target=lambda: refresh.set_result(self._try_refresh()), daemon=True).start()
            return self._refresh

    def _try_refresh(self) -> Failure | None:
        try:
            import google.auth
            from google.auth.credentials import with_scopes_if_required
            from google.auth.exceptions import TransportError
            from google.auth.transport.requests import Request
        except ImportError:
            return Failure("Vertex AI needs google-auth. Install it with `pip install 'bide[vertex]'`.")
        credentials, project = self._credentials.value, self._credentials_project
        try:
            if credentials is None:
                credentials, project = google.auth.default(_GOOGLE_SCOPES)
            credentials = with_scopes_if_required(credentials, _GOOGLE_SCOPES)  # type: ignore[no-untyped-call]
            if not credentials.valid:
                request = Request()
                with request.session:
                    credentials.refresh(request)
        except Exception as error:
            secrets = [getattr(credentials, name, None) or "" for name in ("token", "refresh_token", "client_secret")]
            retryable = isinstance(error, TransportError) or getattr(error, "retryable", False)
            detail = redacted(str(error), secrets)
            return Failure("No token from Google", detail, advice=_GOOGLE_ADVICE * (not retryable), retryable=retryable)
        self._credentials = Secret(credentials)
        self._credentials_project = project or getattr(credentials, "project_id", None) or ""
        return None


def _vertex_host(location: str) -> str:
    if location in ("us", "eu"):
        return f"aiplatform.{location}.rep.googleapis.com"
    return "aiplatform.googleapis.com" if location == "global" else f"{location}-aiplatform.googleapis.com"
