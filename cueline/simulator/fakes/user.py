"""The transport of a simulation, which sends the scenario's user input and records the agent's playout."""

import heapq
import itertools
import math
from collections.abc import AsyncIterator

from cueline.adapters.playout_recorder import PlayoutRecorder
from cueline.messages.turns import KeyPressed
from cueline.runtime.clock import Clock
from cueline.simulator.checker.record import EndCallAttempt, SessionRecord
from cueline.simulator.fakes.transport import FRAME_MS, SILENT_FRAME, SPEECH_FRAME
from cueline.simulator.fakes.user_script import UserScriptScheduler
from cueline.simulator.faults import FaultInjector, get_fault_delay_ms, raise_or_stall
from cueline.simulator.scenario import DtmfInput, Utterance

_TRAILING_SILENCE_MS = 200
_TRANSFER_LATENCY_MS = 200


class ScriptedTransport(PlayoutRecorder):
    """A transport that is subject to the scenario's "input", "output" and "line" faults."""

    def __init__(
        self, clock: Clock, scheduler: UserScriptScheduler, faults: FaultInjector, record: SessionRecord
    ) -> None:
        super().__init__(clock.now)
        self._clock = clock
        self._scheduler = scheduler
        self._faults = faults
        self._record = record
        self._has_output_stalls = bool(faults.get_faults("output"))
        self._is_speech_by_frame_end_ms: dict[int, bool] = {}
        self._input_heap: list[tuple[int, int, str]] = []
        """The time, the sequence number and the DTMF digit of each input. For a frame, the digit is empty."""
        self._sequence_numbers = itertools.count()
        scheduler.utterance_listeners.append(self._schedule_frames)
        scheduler.dtmf_listeners.append(self._schedule_digits)

    async def listen(self) -> AsyncIterator[bytes | KeyPressed]:
        """Yield each frame at its end time. Long silences are omitted, which saves most of the CPU time."""
        while True:
            arrival_ms = math.inf
            if self._input_heap:
                arrival_ms = self._faults.apply_stalls(self._input_heap[0][0], "input")
            hang_up_ms = self._record.hang_up_ms
            if not await self._scheduler.sleep_or_poll(min(arrival_ms, hang_up_ms)):
                continue
            if arrival_ms <= hang_up_ms:
                yield self._pop_input()
            elif hang_up_ms == self._record.hang_up_ms:  # Otherwise it was postponed during the sleep.
                return

    async def hang_up(self) -> None:
        """Record a hang-up, which completes immediately unless a "line" fault applies."""
        await self._end_call(transfer_target="", latency_ms=0)

    async def transfer(self, to: str) -> None:
        """Record a transfer, which takes 200 ms unless a "line" fault applies."""
        await self._end_call(transfer_target=to, latency_ms=_TRANSFER_LATENCY_MS)

    def get_next_start_ms(self) -> float:
        """Return the time at which audio that is queued now starts to play, after any "output" stall."""
        start_ms = super().get_next_start_ms()
        return self._faults.apply_stalls(start_ms, "output") if self._has_output_stalls else start_ms

    def unplayed_ms(self) -> float:
        """Return the duration of the queued audio, or 0 without stalls, since the clock is exact then."""
        if not self._has_output_stalls:
            return 0
        now_ms = self.now()
        unplayed_ms = 0.0
        for chunk in reversed(self.played_chunks):
            if chunk.end_ms <= now_ms:
                break
            unplayed_ms += chunk.end_ms - max(now_ms, chunk.start_ms)
        return unplayed_ms

    def _pop_input(self) -> bytes | KeyPressed:
        time_ms, _, digit = heapq.heappop(self._input_heap)
        if digit:
            self._record.key_presses.append((self.now(), digit))
            return KeyPressed(digit)
        return SPEECH_FRAME if self._is_speech_by_frame_end_ms[time_ms] else SILENT_FRAME

    def _push_input(self, time_ms: int, digit: str = "") -> None:
        heapq.heappush(self._input_heap, (time_ms, next(self._sequence_numbers), digit))

    def _schedule_frames(self, utterance: Utterance) -> None:
        first_frame_start_ms = utterance.at // FRAME_MS * FRAME_MS
        speech_end_ms = utterance.end_ms
        has_audio = speech_end_ms > utterance.at
        silence_ms = 0 if utterance.mutes else _TRAILING_SILENCE_MS
        for frame_start_ms in range(first_frame_start_ms, speech_end_ms + silence_ms, FRAME_MS):
            frame_end_ms = frame_start_ms + FRAME_MS
            if frame_end_ms not in self._is_speech_by_frame_end_ms:
                self._is_speech_by_frame_end_ms[frame_end_ms] = False
                self._push_input(frame_end_ms)
            if has_audio and frame_start_ms < speech_end_ms:
                self._is_speech_by_frame_end_ms[frame_end_ms] = True

    def _schedule_digits(self, dtmf_input: DtmfInput) -> None:
        for index, digit in enumerate(dtmf_input.press):
            self._push_input(dtmf_input.at + index * dtmf_input.every, digit)

    async def _end_call(self, *, transfer_target: str, latency_ms: int) -> None:
        attempt = EndCallAttempt(self.now(), transfer_target)
        fault = self._faults.inject_fault("line")
        self._record.end_attempts.append(attempt)
        try:
            await self._clock.sleep_until(attempt.start_ms + latency_ms + get_fault_delay_ms(fault))
            await raise_or_stall(fault)
            attempt.succeeded = True
        finally:
            attempt.end_ms = self.now()
