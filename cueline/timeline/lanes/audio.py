"""The AudioOutput's lane."""

from typing import assert_never

from cueline.actors.text import join_words
from cueline.messages.speech import PlaybackPaused, SentencePlayed, SpeechStarted
from cueline.timeline.chart import INHERITED_COLOR, Chart, ChartItem
from cueline.trace.format import AudioSent, Crashed

_LaneMessage = SpeechStarted | AudioSent | PlaybackPaused | SentencePlayed | Crashed
_MIN_AUDIBLE_GAP_MS = 20


class PlayoutLane:
    """Draws each sentence as it was played out, with its pauses and gaps."""

    def __init__(self, chart: Chart) -> None:
        self._chart = chart
        self._utterance_id = ""
        self._sentence_bar: ChartItem | None = None
        self._buffer_empty_at_ms: float | None = None  # None while playout is paused

    def draw_message(self, message: _LaneMessage) -> None:
        """Update the chart for `message`."""
        match message:
            case SpeechStarted(utterance_id):
                self._utterance_id = utterance_id
            case AudioSent(speech):
                if speech.pcm:
                    self._draw_audio(speech.duration_ms)
            case PlaybackPaused():
                bar = self._ensure_sentence_bar()
                self._buffer_empty_at_ms = None
                self._chart.start_phase(bar, "waiting")
                self._chart.add_step(bar, "paused for the caller's sound")
            case SentencePlayed(words, is_complete):
                self._end_sentence(join_words(words) + ("" if is_complete else " … (cut)"))
            case Crashed():
                self._end_sentence("cut by a crash")
            case _:
                assert_never(message)

    def _ensure_sentence_bar(self) -> ChartItem:
        if self._sentence_bar is None:
            self._sentence_bar = self._chart.add_bar("playout", "playout", "Sound")
            self._sentence_bar.reply_id = self._utterance_id
            self._buffer_empty_at_ms = self._chart.time_ms
        return self._sentence_bar

    def _draw_audio(self, duration_ms: float) -> None:
        chart = self._chart
        bar = self._ensure_sentence_bar()
        if self._buffer_empty_at_ms is None:
            chart.add_step(bar, "resumed")
        elif chart.time_ms - self._buffer_empty_at_ms >= _MIN_AUDIBLE_GAP_MS:
            gap_start_ms = round(self._buffer_empty_at_ms)
            chart.start_phase(bar, "error", gap_start_ms)
            chart.add_step(bar, f"audio came after a gap of {chart.time_ms - gap_start_ms} ms")
        chart.start_phase(bar, INHERITED_COLOR)
        self._buffer_empty_at_ms = max(self._buffer_empty_at_ms or 0, chart.time_ms) + duration_ms

    def _end_sentence(self, label: str) -> None:
        if self._sentence_bar:
            self._sentence_bar.label = label.strip()
            self._chart.end_bar(self._sentence_bar)
            self._sentence_bar = None
