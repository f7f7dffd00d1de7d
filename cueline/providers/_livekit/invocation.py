"""Shared setup for invoking a LiveKit plugin: an HTTP session, disabled retries and redacted errors."""

import asyncio
import contextvars
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from cueline.extras import require_extra
from cueline.messages.audio import BYTES_PER_SAMPLE, INPUT_SAMPLE_RATE
from cueline.providers.log_filter import mask_credentials_in_logs
from cueline.redaction import redact_credentials

with require_extra("livekit"):
    from livekit import rtc
    from livekit.agents import APIConnectOptions
    from livekit.agents.utils import http_context

_ContextFuture = asyncio.Future[contextvars.Context]

NO_RETRIES = APIConnectOptions(max_retry=0)
"""Cueline does the retries, because it knows which output has already been played."""

_SECRET_NAME_PATTERN = re.compile("key$|token$|secret|password")
_MIN_SECRET_LENGTH = 6
_MAX_SECRET_DEPTH = 3
_MAX_ERROR_CHARS = 400

# Each entry also references the task, because the event loop holds tasks only weakly.
_http_contexts_by_loop: dict[asyncio.AbstractEventLoop, tuple[_ContextFuture, asyncio.Task[None]]] = {}


class PluginError(RuntimeError):
    """A LiveKit plugin raised an exception. The message names the plugin and contains no API key."""


def create_audio_frame(pcm: bytes) -> rtc.AudioFrame:
    """Wrap mono `pcm` at `INPUT_SAMPLE_RATE` in a LiveKit frame."""
    return rtc.AudioFrame(
        pcm, sample_rate=INPUT_SAMPLE_RATE, num_channels=1, samples_per_channel=len(pcm) // BYTES_PER_SAMPLE
    )


async def run_in_http_context[T](function: Callable[[], T]) -> T:
    """Call `function` so that it and its tasks see an HTTP session: the LiveKit job's, or else the loop's."""
    context = contextvars.copy_context()
    try:
        http_context.http_session()
    except RuntimeError:
        loop_context = await _get_loop_http_context()
        for variable, value in loop_context.items():
            context.run(variable.set, value)
    return context.run(function)


async def _get_loop_http_context() -> contextvars.Context:
    """A plugin caches its first HTTP session and serves many callers, so the event loop must own it."""
    loop = asyncio.get_running_loop()
    if loop not in _http_contexts_by_loop:
        context_future: _ContextFuture = loop.create_future()
        task = loop.create_task(
            _run_http_session(context_future), name="cueline:plugin-http", context=contextvars.Context()
        )
        task.add_done_callback(lambda _: _http_contexts_by_loop.pop(loop))
        _http_contexts_by_loop[loop] = (context_future, task)
    context_future, _ = _http_contexts_by_loop[loop]
    return await asyncio.shield(context_future)


async def _run_http_session(context_future: _ContextFuture) -> None:
    try:
        async with http_context.open():
            context_future.set_result(contextvars.copy_context())
            await asyncio.Event().wait()  # The event loop cancels this task at shutdown.
    except Exception as error:  # For example, the CA certificates are unreadable.
        if context_future.done():
            raise
        context_future.set_exception(error)


@contextmanager
def wrap_plugin_errors(plugin: object) -> Iterator[None]:
    """Convert any exception to a `PluginError`. The cause is dropped, because it may contain the API key."""
    try:
        yield
    except Exception as error:
        secrets = _find_secrets(plugin, max_depth=_MAX_SECRET_DEPTH)
        message = redact_credentials(f"{type(error).__name__}: {error}", secrets)
        raise PluginError(f"{type(plugin).__module__}: {message[:_MAX_ERROR_CHARS]}") from None


def mask_plugin_keys_in_logs(plugin: object) -> None:
    """Mask the API keys of `plugin` in the records of LiveKit's loggers."""
    mask_credentials_in_logs(plugin, _find_secrets(plugin, max_depth=_MAX_SECRET_DEPTH), "livekit")


def _find_secrets(instance: object, *, max_depth: int) -> Iterator[str]:
    """A plugin stores its API key in an attribute, in its options or in the vendor's client."""
    for name, value in list(getattr(instance, "__dict__", {}).items()):
        if isinstance(value, str):
            if len(value) >= _MIN_SECRET_LENGTH and _SECRET_NAME_PATTERN.search(str(name).lower()):
                yield value
        elif max_depth > 1:
            children = value if isinstance(value, list) else [value]
            for child in children:
                yield from _find_secrets(child, max_depth=max_depth - 1)
