"""Adapts a LiveKit VAD plugin to the `VAD` protocol."""

import asyncio
from typing import Any, cast

from loguru import logger

from cueline.extras import require_extra
from cueline.messages.audio import get_duration_ms
from cueline.providers._livekit.detection import inherits_from_module
from cueline.providers._livekit.invocation import (
    PluginError,
    create_audio_frame,
    run_in_http_context,
    wrap_plugin_errors,
)

with require_extra("livekit"):
    from livekit.agents import vad

_INFERENCE_TIMEOUT_S = 0.2
_MAX_BUFFERED_WINDOWS = 2
_ROUNDING_TOLERANCE_S = 1e-6
_DEFAULT_ACTIVATION_THRESHOLD = 0.5
_DEFAULT_DEACTIVATION_RATIO = 0.7


class LiveKitVAD:
    """A VAD that classifies audio with `plugin`. Raises `TypeError` for `livekit.agents.inference.VAD`."""

    def __init__(self, plugin: vad.VAD) -> None:
        if inherits_from_module(plugin, "livekit.agents.inference"):
            raise TypeError(
                "the licence of livekit.agents.inference.VAD's model forbids its use in other frameworks; "
                "pass livekit.plugins.silero.VAD.load(), or omit vad"
            )
        self.plugin = plugin

    def open(self) -> _VADStream:
        """Return a new stream for one session."""
        return _VADStream(self.plugin)


class _VADStream:
    """Thresholds each window's probability, because a plugin delays its start and end events."""

    def __init__(self, plugin: vad.VAD) -> None:
        self._activation_threshold, self._deactivation_threshold = get_thresholds(plugin)
        self._plugin = plugin
        self._stream: vad.VADStream | None = None
        self._reader_task: asyncio.Task[None] | None = None
        self._error: PluginError | None = None
        self._progress_event = asyncio.Event()
        self._pushed_duration_s = 0.0
        self._processed_duration_s = 0.0
        self._buffered_window_count = 1
        self._has_probabilities = False
        self._is_speaking = False

    async def is_speech(self, frame: bytes) -> bool:
        """Push `frame` and return the latest classification. Raises `PluginError` if the plugin failed."""
        stream = self._stream or await self._open_stream()
        if self._error:
            raise self._error
        stream.push_frame(create_audio_frame(frame))
        self._pushed_duration_s += get_duration_ms(frame) / 1000
        if self._buffered_window_count <= _MAX_BUFFERED_WINDOWS:
            await self._wait_for_inference()
        else:
            await asyncio.sleep(0)
        return self._is_speaking

    async def _open_stream(self) -> vad.VADStream:
        self._stream = await run_in_http_context(self._plugin.stream)
        reader_task = asyncio.create_task(self._read_events(self._stream))
        self._reader_task = reader_task
        # The `VAD` protocol has no close method, so the stream ends with the task that pushes its frames.
        input_task = asyncio.current_task()
        assert input_task
        input_task.add_done_callback(lambda _: reader_task.cancel())
        return self._stream

    async def _wait_for_inference(self) -> None:
        """Wait only for windows that the plugin has in full, so the delay is at most its inference time."""
        buffered_duration_s = self._buffered_window_count * self._plugin.capabilities.update_interval
        target_duration_s = self._pushed_duration_s - buffered_duration_s + _ROUNDING_TOLERANCE_S
        try:
            async with asyncio.timeout(_INFERENCE_TIMEOUT_S):
                while self._processed_duration_s < target_duration_s and not self._error:
                    self._progress_event.clear()
                    await self._progress_event.wait()
        except TimeoutError:  # The plugin buffers audio for resampling, or reports no windows.
            self._buffered_window_count += 1

    async def _read_events(self, stream: vad.VADStream) -> None:
        try:
            with wrap_plugin_errors(self._plugin):
                async for event in stream:
                    self._handle_event(event)
                raise ConnectionError("the VAD stream ended unexpectedly")
        except PluginError as error:
            self._error = error
            self._progress_event.set()
        finally:
            await stream.aclose()

    def _handle_event(self, event: vad.VADEvent) -> None:
        if event.type == vad.VADEventType.INFERENCE_DONE:
            self._processed_duration_s = event.timestamp
            if event.probability > 0:
                self._has_probabilities = True
            if self._has_probabilities:
                threshold = self._deactivation_threshold if self._is_speaking else self._activation_threshold
                self._is_speaking = event.probability >= threshold
            self._progress_event.set()
        elif not self._has_probabilities:
            self._is_speaking = event.type == vad.VADEventType.START_OF_SPEECH


def get_thresholds(plugin: vad.VAD) -> tuple[float, float]:
    """Return the activation and deactivation thresholds of `plugin`.

    LiveKit's base class defines neither. Silero's plugin, and those modelled on it, store them in `_opts`.
    """
    try:
        options = cast(Any, plugin)._opts
        activation_threshold = options.activation_threshold
    except AttributeError:
        logger.info(
            "{} has no _opts.activation_threshold; using {}",
            type(plugin).__name__,
            _DEFAULT_ACTIVATION_THRESHOLD,
        )
        return _DEFAULT_ACTIVATION_THRESHOLD, _DEFAULT_ACTIVATION_THRESHOLD * _DEFAULT_DEACTIVATION_RATIO
    if hasattr(options, "deactivation_threshold"):
        return activation_threshold, options.deactivation_threshold
    return activation_threshold, activation_threshold * _DEFAULT_DEACTIVATION_RATIO
