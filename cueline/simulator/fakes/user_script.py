"""Schedules each user input: at a fixed time, after a phrase of the agent, or when the agent is idle."""

import asyncio
import bisect
import math
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from cueline.actors.text import contains_phrase, normalize_words
from cueline.adapters.playout_recorder import PlayoutRecorder
from cueline.runtime.clock import Clock
from cueline.session import Session
from cueline.simulator.checker.record import SessionRecord
from cueline.simulator.scenario import DtmfInput, Scenario, Utterance

_POLL_INTERVAL_MS = 100
_REACTION_TIME_MS = 300
"""Exceeds `_POLL_INTERVAL_MS`, so that the transport and the STT see a new input before it is due."""
_HANG_UP_DELAY_MS = 30_000


class UserScriptScheduler:
    """Assigns a start time to each `[[caller]]` and `[[keys]]` entry, and passes it to the listeners."""

    def __init__(self, clock: Clock, scenario: Scenario, record: SessionRecord) -> None:
        self._clock = clock
        self._scenario = scenario
        self._record = record
        self.utterance_listeners: list[Callable[[Utterance], object]] = []
        self.dtmf_listeners: list[Callable[[DtmfInput], object]] = []
        self.pending_inputs: list[Utterance | DtmfInput] = []
        """The inputs that wait for their start condition, or for that of an earlier input."""
        record.hang_up_ms = _HANG_UP_DELAY_MS if scenario.hang_up_at is None else scenario.hang_up_at

    def start(self, session: Session, playout_recorder: PlayoutRecorder) -> list[asyncio.Task[None]]:
        """Schedule the inputs, and return the tasks that wait for start conditions."""
        scenario = self._scenario
        return [
            *self._schedule_inputs(scenario.caller, self.utterance_listeners, session, playout_recorder),
            *self._schedule_inputs(scenario.keys, self.dtmf_listeners, session, playout_recorder),
        ]

    async def sleep_or_poll(self, deadline_ms: float) -> bool:
        """Sleep until `deadline_ms`, and return whether it was reached.

        While `pending_inputs` is not empty, sleep for at most one poll interval, because a new input may be
        scheduled before `deadline_ms`.
        """
        wake_ms = deadline_ms
        if self.pending_inputs:
            wake_ms = min(deadline_ms, self._clock.now() + _POLL_INTERVAL_MS)
        if wake_ms == math.inf:
            await asyncio.Event().wait()
        else:
            await self._clock.sleep_until(wake_ms)
        return wake_ms == deadline_ms

    def _schedule_inputs[Input: (Utterance, DtmfInput)](
        self,
        user_inputs: Sequence[Input],
        listeners: list[Callable[[Input], object]],
        session: Session,
        playout_recorder: PlayoutRecorder,
    ) -> list[asyncio.Task[None]]:
        async def schedule_sequentially() -> None:
            previous_end_ms = 0
            for user_input in user_inputs:
                while not self._is_ready(user_input, previous_end_ms, session, playout_recorder):
                    await self._clock.sleep_until(self._clock.now() + _POLL_INTERVAL_MS)
                start_ms = max(user_input.at, self._clock.now() + _REACTION_TIME_MS)
                timed_input = replace(user_input, at=start_ms, after=None)
                if self._scenario.hang_up_at is None:
                    self._record.hang_up_ms = max(self._record.hang_up_ms, start_ms + _HANG_UP_DELAY_MS)
                for listener in listeners:
                    listener(timed_input)
                self.pending_inputs.remove(user_input)
                previous_end_ms = timed_input.end_ms
                await self._clock.sleep_until(previous_end_ms)

        if not all(user_input.is_timed for user_input in user_inputs):
            self.pending_inputs += user_inputs
            return [asyncio.create_task(schedule_sequentially())]
        for user_input in sorted(user_inputs, key=lambda user_input: user_input.at):
            for listener in listeners:
                listener(user_input)
        return []

    def _is_ready(
        self,
        user_input: Utterance | DtmfInput,
        previous_end_ms: int,
        session: Session,
        playout_recorder: PlayoutRecorder,
    ) -> bool:
        if user_input.is_timed:
            return True
        if user_input.after is None:
            # The session's state lags the previous input, so it may be "idle" only because of that lag.
            return session.state == "idle" and self._clock.now() >= previous_end_ms + _REACTION_TIME_MS
        words = playout_recorder.played_words
        first_index = bisect.bisect_left(words, previous_end_ms, key=lambda word: word.start)
        played_text = " ".join(word.word for word in words[first_index:] if not word.cut)
        return session.state != "speaking" and contains_phrase(
            normalize_words(played_text), normalize_words(user_input.after)
        )
