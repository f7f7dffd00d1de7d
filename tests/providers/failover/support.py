"""A scripted provider for the failover tests."""

import asyncio

from cueline.simulator import run_virtual

STALL = object()
"""A script step at which the stream stops responding."""
REJECTED_FRAME = b"rejected"
"""The first STT stream raises when this frame is pushed."""

_STEP_DELAY_S = 1
_STALL_DELAY_S = 10**6


class ScriptedProvider:
    """An LLM, TTS or STT that runs one script per request. A step is an item, an exception or `STALL`."""

    def __init__(self, *scripts):
        self.requests = []
        self.frames_by_stream = []
        self._scripts = list(scripts)

    async def _run_script(self, request=None):
        self.requests.append(request)
        for step in self._scripts.pop(0):
            await asyncio.sleep(_STALL_DELAY_S if step is STALL else _STEP_DELAY_S)
            if isinstance(step, BaseException):
                raise step
            yield step

    generate = _run_script
    synthesize = _run_script
    transcripts = _run_script

    def open(self):
        self.frames_by_stream.append([])
        return self

    def push(self, frame, voiced):
        if frame == REJECTED_FRAME and len(self.frames_by_stream) == 1:
            raise ConnectionResetError
        self.frames_by_stream[-1].append(frame)


def collect_items(*streams):
    """Consume `streams` in order on virtual time, and return their non-empty items."""

    async def consume_streams():
        return [item for stream in streams async for item in stream if item]

    return run_virtual(consume_streams())
