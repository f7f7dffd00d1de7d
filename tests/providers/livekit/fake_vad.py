"""A fake LiveKit VAD plugin that classifies any nonzero audio as speech."""

import asyncio

from livekit.agents import vad

_WINDOW_SAMPLES = 512
_WINDOW_BYTES = 1024
_WINDOW_DURATION_S = 0.032
_STATE_CHANGE_WINDOW_COUNT = 5


class FakeVADPlugin(vad.VAD):
    """Like Silero's plugin, reports each 32 ms window from a thread, and starts and ends with a delay."""

    def __init__(self, *, reports_windows=True, should_fail=False, buffered_byte_count=0):
        super().__init__(capabilities=vad.VADCapabilities(update_interval=_WINDOW_DURATION_S))
        self.reports_windows = reports_windows
        self.should_fail = should_fail
        self.buffered_byte_count = buffered_byte_count
        self.streams = []

    def stream(self):
        self.streams.append(_FakeVADStream(self))
        return self.streams[-1]


class _FakeVADStream(vad.VADStream):
    async def _main_task(self):
        audio = b""
        window_count = 0
        is_speaking = False
        mismatch_count = 0
        async for frame in self._input_ch:
            if self._vad.should_fail:
                raise OSError("the model file is missing")
            audio += frame.data.tobytes()
            while len(audio) >= _WINDOW_BYTES + self._vad.buffered_byte_count:
                is_speech = await asyncio.to_thread(any, audio[:_WINDOW_BYTES])
                audio = audio[_WINDOW_BYTES:]
                window_count += 1
                if self._vad.reports_windows:
                    self._emit_event("inference_done", window_count, probability=0.9 if is_speech else 0.01)
                mismatch_count = mismatch_count + 1 if is_speech != is_speaking else 0
                if mismatch_count == _STATE_CHANGE_WINDOW_COUNT:
                    is_speaking = is_speech
                    mismatch_count = 0
                    self._emit_event("start_of_speech" if is_speech else "end_of_speech", window_count)

    def _emit_event(self, event_type, window_count, **fields):
        event = vad.VADEvent(
            type=vad.VADEventType(event_type),
            samples_index=window_count * _WINDOW_SAMPLES,
            timestamp=window_count * _WINDOW_DURATION_S,
            speech_duration=0,
            silence_duration=0,
            **fields,
        )
        self._event_ch.send_nowait(event)
