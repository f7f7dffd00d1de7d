"""The caller's lane."""

from typing import NamedTuple, assert_never

from cueline.actors.text import join_words
from cueline.messages.audio import Transcript
from cueline.messages.session import Closing, TransportDisconnected
from cueline.messages.turns import InputDiscarded, KeyPressed, TextTyped, UserSpeechStarted, UserSpeechStopped
from cueline.timeline.chart import Chart, ChartItem

_LaneMessage = (
    UserSpeechStarted
    | UserSpeechStopped
    | Transcript
    | TextTyped
    | KeyPressed
    | InputDiscarded
    | TransportDisconnected
    | Closing
)
# After a shorter gap, speech or a DTMF key extends the previous bar.
_MIN_SPEECH_GAP_MS = 300
_MIN_DTMF_GAP_MS = 2000


class _OpenSegment(NamedTuple):
    bar: ChartItem
    preceding_text: str
    """The transcript of the bar's earlier segments."""


class UserLane:
    """Draws the caller's voice activity with its transcript, typed text and DTMF keys."""

    def __init__(self, chart: Chart) -> None:
        self._chart = chart
        self._speech_bar: ChartItem | None = None
        self._dtmf_bar: ChartItem | None = None
        self._last_key_ms = 0
        self._open_segments: dict[int | None, _OpenSegment] = {}

    def draw_message(self, message: _LaneMessage) -> None:
        """Update the chart for `message`."""
        chart = self._chart
        match message:
            case UserSpeechStarted(start_ms):
                self._start_speech_bar(start_ms)
            case UserSpeechStopped(end_ms):
                self._end_speech_bar(end_ms)
            case Closing():
                self._end_speech_bar(chart.time_ms)
            case Transcript():
                self._draw_transcript(message)
            case TextTyped(text):
                chart.add_marker("user_input", "caller", "Typed", f"typed: {text}", is_listed=False)
            case KeyPressed(key):
                self._draw_key(key)
            case InputDiscarded(text, reason):
                label = f"discarded as {reason}: {text}" if text else f"discarded as {reason}"
                marker = chart.add_marker(
                    "user_input", "neutral", "Discarded input", label, is_listed=bool(text)
                )
                marker.short_label = reason
            case TransportDisconnected():
                chart.add_marker("user_speech", "caller", "Hang-up", "hung up")
            case _:
                assert_never(message)

    def _start_speech_bar(self, start_ms: int) -> None:
        bar = self._speech_bar
        if bar is None or (bar.end_ms is not None and start_ms - bar.end_ms >= _MIN_SPEECH_GAP_MS):
            self._speech_bar = self._chart.add_bar(
                "user_speech", "neutral", "Sound", "no words", start_ms=start_ms
            )
        else:
            bar.end_ms = None

    def _end_speech_bar(self, end_ms: int) -> None:
        if self._speech_bar and self._speech_bar.end_ms is None:
            self._chart.end_bar(self._speech_bar, end_ms)

    def _draw_key(self, key: str) -> None:
        chart = self._chart
        if self._dtmf_bar is None or chart.time_ms - self._last_key_ms >= _MIN_DTMF_GAP_MS:
            self._dtmf_bar = chart.add_bar("user_input", "caller", "Keys", "pressed ")
        self._last_key_ms = chart.time_ms
        self._dtmf_bar.label += key
        chart.add_step(self._dtmf_bar, key)
        chart.end_bar(self._dtmf_bar)

    def _draw_transcript(self, transcript: Transcript) -> None:
        """A segment belongs to the speech bar that was the latest when its first text arrived."""
        text = transcript.text.strip()
        segment_id = transcript.segment
        if segment_id not in self._open_segments:
            if not text:
                return
            bar = self._speech_bar or self._chart.add_marker("user_speech", "caller", title="", label="")
            has_transcript = bar.color == "caller"
            self._open_segments[segment_id] = _OpenSegment(bar, bar.label if has_transcript else "")
        bar, preceding_text = self._open_segments[segment_id]
        if transcript.final:
            del self._open_segments[segment_id]
        self._chart.add_step(bar, f"{'final' if transcript.final else 'interim'}: {text}")
        if text:
            bar.color = "caller"
            bar.title = "Caller's speech"
            bar.label = join_words(filter(None, (preceding_text, text)))
