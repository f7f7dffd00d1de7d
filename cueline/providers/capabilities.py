"""Reads the optional methods and attributes of a provider into one struct, which its wrappers share."""

from collections.abc import Awaitable, Callable

from msgspec import Struct

from cueline.actors.protocols import Loadable, Primable
from cueline.messages.chat import Request


class Capabilities(Struct, frozen=True, kw_only=True):
    """The optional features of one provider."""

    provider: object
    """The provider without any `ProviderWrapper`. Its `id` is the key of state that wrappers share."""
    load: Callable[[], Awaitable[None]] | None
    prime: Callable[[Request], Awaitable[None]] | None
    min_timeout_ms: float
    """The provider's `patience_ms` attribute, or 0."""
    context_tokens: int | None

    @property
    def provider_name(self) -> str:
        """The provider's class name, for log records and error messages."""
        return type(self.provider).__name__

    def get_voice(self) -> object:
        """Return the current `voice` attribute of a TTS, or None. It may change during a session."""
        return getattr(self.provider, "voice", None)


class ProviderWrapper[Provider]:
    """Base class for a provider that delegates to `inner` and has the same capabilities.

    A subclass that intercepts an optional method replaces that field of `capabilities`.
    """

    def __init__(self, inner: Provider) -> None:
        self.inner = inner
        self.capabilities = get_capabilities(inner)


def get_capabilities(provider: object) -> Capabilities:
    """Return the capabilities that a `ProviderWrapper` has stored, or read those of any other provider."""
    if isinstance(provider, ProviderWrapper):
        return provider.capabilities
    context_tokens = getattr(provider, "context_tokens", None)
    return Capabilities(
        provider=provider,
        load=provider.load if isinstance(provider, Loadable) else None,
        prime=provider.prime if isinstance(provider, Primable) else None,
        min_timeout_ms=getattr(provider, "patience_ms", 0),
        context_tokens=context_tokens if isinstance(context_tokens, int) else None,
    )


def get_retry_after_s(error: BaseException) -> float | None:
    """Return the optional `retry_after_s` attribute of a provider's error, or None."""
    return getattr(error, "retry_after_s", None)
