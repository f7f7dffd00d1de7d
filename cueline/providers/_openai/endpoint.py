"""An HTTP route of an OpenAI-compatible server, with authentication and error redaction."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

from cueline.extras import require_extra
from cueline.providers._openai.http_clients import HttpClientCache
from cueline.providers.log_filter import mask_credentials_in_logs
from cueline.providers.openai_errors import ServiceError, parse_error_message, parse_retry_after_s
from cueline.providers.vendors import find_vendor
from cueline.redaction import redact_credentials

with require_extra("openai"):
    import httpx

_MAX_ERROR_CHARS = 400


class Endpoint:
    """Sends POST requests to `route` under `base_url`, and redacts credentials from every error.

    Raises:
        ValueError: `base_url` is not an HTTP URL, or `api_key` or a header is not printable ASCII.
    """

    def __init__(
        self,
        model: str,
        base_url: str,
        route: str,
        *,
        api_key: str | None,
        headers: Mapping[str, str] | None,
        keep_alive: bool | None,
    ) -> None:
        url = httpx.URL(base_url)
        if url.scheme not in ("http", "https") or not url.host:
            raise ValueError("base_url must start with http:// or https://")
        origin = f"{url.scheme}://{url.netloc.decode()}"
        self.redacted_url = origin + url.path
        """`base_url` without its credentials and query."""
        self.vendor = find_vendor(origin)
        self.keep_alive = url.scheme == "https" if keep_alive is None else keep_alive
        self._model = model
        self._url = url.copy_with(path=url.path.rstrip("/") + route)
        self._clients = HttpClientCache(url.host, keep_alive=self.keep_alive)
        self._missing_key_message = ""
        self._headers = self._build_headers(api_key, headers or {})
        self._secrets = _collect_secrets(url, self._headers)
        # httpx logs the URL of each request.
        mask_credentials_in_logs(self, (url.userinfo.decode(), url.query.decode()), "httpx")

    async def get_client(self) -> httpx.AsyncClient:
        """Return the running event loop's client. Raises `ServiceError` if the vendor's key is not set."""
        if self._missing_key_message:
            raise ServiceError(self._missing_key_message)
        return await self._clients.get_client()

    @asynccontextmanager
    async def post(self, *, accept: str, **request_options: Any) -> AsyncIterator[httpx.Response]:
        """Yield a successful response whose body is still unread.

        An error status, or an HTTP error while the body is read, raises `ServiceError`.
        """
        client = await self.get_client()
        headers = httpx.Headers({"accept": accept})
        headers.update(self._headers)
        try:
            async with client.stream("POST", self._url, headers=headers, **request_options) as response:
                if not response.is_success:
                    raise await _read_status_error(response)
                yield response
        # Both are raised `from None`, because the text of the cause may contain the API key.
        except ServiceError as error:
            raise ServiceError(self._format_error(str(error)), error.status, error.retry_after_s) from None
        except httpx.HTTPError as error:
            summary = "cannot be reached" if isinstance(error, httpx.ConnectError) else "failed to respond"
            detail = str(error) or type(error).__name__
            raise ServiceError(self._format_error(f"{summary}: {detail}")) from None

    def _build_headers(self, api_key: str | None, custom_headers: Mapping[str, str]) -> httpx.Headers:
        headers = {name.lower(): value.strip() for name, value in custom_headers.items()}
        if api_key is None and self.vendor and "authorization" not in headers:
            try:
                api_key = self.vendor.get_api_key()
            except LookupError as error:
                # Reported on first use, because a simulated session needs no API key.
                self._missing_key_message = str(error)
        if api_key and api_key.strip():
            headers.setdefault("authorization", f"Bearer {api_key.strip()}")
        if not all(value.isascii() and value.isprintable() for value in headers.values()):
            raise ValueError("api_key and headers must be printable ASCII")
        return httpx.Headers(headers)

    def _format_error(self, message: str) -> str:
        message = redact_credentials(message, self._secrets)
        return f"{self._model} at {self.redacted_url} {message[:_MAX_ERROR_CHARS]}"


def get_content_type(response: httpx.Response) -> str:
    """Return the lowercase Content-Type header, or a placeholder for error messages if there is none."""
    return str(response.headers.get("content-type", "no content type")).lower()


def _collect_secrets(url: httpx.URL, headers: httpx.Headers) -> list[str]:
    """Return the strings to redact, longest first, since one may contain another."""
    # A server that quotes a credential omits its scheme, such as "Bearer".
    secrets = [value.split(" ", 1)[-1] for value in headers.values()]
    secrets += [url.password, *url.params.values()]
    return sorted(filter(None, secrets), key=len, reverse=True)


async def _read_status_error(response: httpx.Response) -> ServiceError:
    await response.aread()
    message = parse_error_message(response.text) or response.reason_phrase
    return ServiceError(
        f"answered {response.status_code}: {message}",
        status=response.status_code,
        retry_after_s=parse_retry_after_s(response.headers),
    )
