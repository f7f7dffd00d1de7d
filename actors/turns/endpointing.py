"""Chooses the endpointing delay: how long a silence must last to end a turn."""

import asyncio
from collections.abc import Callable

from cueline.actors.turns.completeness import PunctuationStyle, classify_completeness
from cueline.actors.turns.turn import Turn
from cueline.messages.settings import Settings

StartPrediction = Callable[[int, str], asyncio.Task[None]]
"""Takes the index of a pause and the turn's text, and starts the end-of-turn model."""


class Endpointer:
    """Combines the turn's text, the STT's own endpointing and the optional end-of-turn model."""

    def __init__(self, start_prediction: StartPrediction | None) -> None:
        self._start_prediction = start_prediction
        self._punctuation = PunctuationStyle()
        self._prediction_task: asyncio.Task[None] | None = None
        self._predicts_finished: bool | None = None
        self._pause_index = 0

    def choose_delay_ms(self, turn: Turn, settings: Settings) -> int:
        """Return the endpointing delay for `turn`. Start the end-of-turn model if its result is needed."""
        if turn.fixed_delay_ms is not None:
            return turn.fixed_delay_ms
        if turn.stt_reports_end is not None:
            return 0 if turn.stt_reports_end else settings.trailing_wait_ms
        delay_ms = self._choose_delay_from_text(turn, settings)
        if self._start_prediction is None or self._predicts_finished is not None:
            return delay_ms
        if self._prediction_task is None:
            self._prediction_task = self._start_prediction(self._pause_index, turn.text)
        return max(delay_ms, settings.neutral_wait_ms)

    def record_prediction(self, pause_index: int, *, is_finished: bool) -> None:
        """Store the model's result, unless the caller has spoken again since that pause."""
        if self._prediction_task and pause_index == self._pause_index:
            self._predicts_finished = is_finished

    def cancel_prediction(self) -> None:
        """Discard the model's result for the current pause, since the caller has gone on."""
        if self._prediction_task:
            self._prediction_task.cancel()
            self._prediction_task = None
            self._pause_index += 1
        self._predicts_finished = None

    def record_committed_turn(self, turn: Turn) -> None:
        """Learn the STT's punctuation style from `turn`."""
        if turn.segments[-1].is_final and not turn.typed_at_ms:
            self._punctuation.learn_from_turn(turn.text)

    def _choose_delay_from_text(self, turn: Turn, settings: Settings) -> int:
        """Either the text or the model can lengthen the delay, since a false endpoint costs more."""
        completeness = classify_completeness(turn.text, settings.language)
        if completeness == "trailing" or self._predicts_finished is False:
            return settings.trailing_wait_ms
        if self._predicts_finished:
            return settings.finished_wait_ms
        last_segment = turn.segments[-1]
        if last_segment.is_final and self._punctuation.is_unterminated(last_segment.text):
            return settings.trailing_wait_ms
        if completeness == "finished":
            return settings.finished_wait_ms
        return settings.neutral_wait_ms
