"""The lane of reply delays."""

from cueline.messages.replies import ReplyTimed
from cueline.session.metrics import LatencyBreakdown
from cueline.timeline.chart import Chart

_ORIGIN_DESCRIPTIONS = {
    "turn": "the caller's last word",
    "outcome": "a tool's outcome",
    "request": "the request for it",
}


class LatencyLane:
    """Draws each `ReplyTimed` event, with its parts in the order of the preceding `LatencyBreakdown`."""

    def __init__(self, chart: Chart) -> None:
        self._chart = chart
        self._breakdown: LatencyBreakdown | None = None
        self._breakdown_time_ms = 0

    def draw_message(self, message: LatencyBreakdown | ReplyTimed) -> None:
        """Update the chart for `message`."""
        if isinstance(message, LatencyBreakdown):
            self._breakdown = message
            self._breakdown_time_ms = self._chart.time_ms
        else:
            self._draw_delay(message)
            self._breakdown = None

    def _draw_delay(self, timing: ReplyTimed) -> None:
        chart = self._chart
        parts = {part: duration_ms for part, duration_ms in timing.parts.items() if duration_ms}
        steps = self._breakdown.steps if self._breakdown else tuple(parts.items())
        end_ms = self._breakdown_time_ms if self._breakdown else chart.time_ms
        label = f"{timing.delay_ms:,} ms"
        bar = chart.add_bar("delays", "neutral", "Reply delay", label, start_ms=end_ms - timing.delay_ms)
        bar.reply_id = timing.utterance
        bar.delay_parts = parts
        bar.delay_origin = timing.since
        bar.properties["Timed from"] = _ORIGIN_DESCRIPTIONS[timing.since]
        phase_start_ms = bar.start_ms
        for part, duration_ms in steps:
            chart.start_phase(bar, f"part-{part}", phase_start_ms)
            phase_start_ms += duration_ms
        chart.end_bar(bar, end_ms)
