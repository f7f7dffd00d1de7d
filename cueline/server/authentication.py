"""Access checks for browser and Twilio connections."""

import hmac
import ipaddress
from collections.abc import Collection, Mapping
from urllib.parse import urlsplit

from cueline.extras import require_extra

with require_extra("server"):
    from starlette.requests import HTTPConnection
    from twilio.request_validator import RequestValidator

MIN_TOKEN_LENGTH = 16
_PROXY_HEADER_PREFIXES = (
    "forwarded",
    "via",
    "x-forwarded-",
    "x-original-",
    "x-real-ip",
    "x-client-ip",
    "true-client-ip",
    "cf-connecting-ip",
    "x-envoy-",
    "tailscale-",
)


def is_loopback(host: str | None) -> bool:
    """Return whether `host` is `localhost` or a loopback IP address."""
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def is_secure_url(url: str) -> bool:
    """Return whether credentials may be sent to `url`, which requires HTTPS, or HTTP on loopback."""
    parts = urlsplit(url)
    return parts.scheme == "https" or (parts.scheme == "http" and is_loopback(parts.hostname))


def is_local_connection(connection: HTTPConnection) -> bool:
    """Return whether the client is on this machine.

    A tunnel or a DNS rebinding attack also connects from loopback, but has a non-loopback `Host` header.
    """
    has_loopback_peer = connection.client is not None and is_loopback(connection.client.host)
    has_loopback_host = is_loopback(_parse_hostname(connection.headers.get("host", "")))
    has_proxy_header = any(header.startswith(_PROXY_HEADER_PREFIXES) for header in connection.headers)
    return has_loopback_peer and has_loopback_host and not has_proxy_header


def is_origin_allowed(connection: HTTPConnection, allowed_origins: Collection[str]) -> bool:
    """Return whether `Origin` is absent, the server's own, or in `allowed_origins`.

    Only browsers send the header, and only browsers are subject to cross-site requests.
    """
    origin = connection.headers.get("origin")
    host = connection.headers.get("host")
    return origin is None or origin in allowed_origins or origin in (f"http://{host}", f"https://{host}")


def is_token_valid(client_token: str, expected_token: str) -> bool:
    """Compare the tokens in constant time."""
    return hmac.compare_digest(client_token.encode(), expected_token.encode())


def build_external_url(connection: HTTPConnection, public_url: str | None, scheme: str) -> str:
    """Return the URL that Twilio requested, without its query.

    `scheme` is a parameter because TLS terminates at a proxy, so `connection` does not have the original.
    """
    path = connection.scope["path"]
    if public_url is None:
        return f"{scheme}://{connection.headers.get('host', '')}{path}"
    base_address = public_url.partition("://")[2].rstrip("/")
    route_path = path.removeprefix(connection.scope.get("root_path", ""))
    return f"{scheme}://{base_address}{route_path}"


def has_valid_twilio_signature(
    connection: HTTPConnection, auth_token: str, urls: Collection[str], form: Mapping[str, str]
) -> bool:
    """Return whether `X-Twilio-Signature` is valid for `form` and any of `urls`."""
    signature = connection.headers.get("x-twilio-signature", "")
    validator = RequestValidator(auth_token)
    try:
        return any(validator.validate(url, form, signature) for url in urls)
    except ValueError:  # the URL was built from a malformed Host header
        return False


def _parse_hostname(host_header: str) -> str | None:
    try:
        return urlsplit(f"//{host_header}").hostname
    except ValueError:
        return None
