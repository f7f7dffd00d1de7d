"""The TurnDetector's lane."""

from typing import assert_never

from cueline.messages.session import AgentState, Interrupted, StateChanged
from cueline.messages.turns import (
    Acknowledged,
    CallerWords,
    EndOfTurnPredicted,
    TurnAmended,
    TurnCommitted,
    UncommittedTranscriptSaved,
)
from cueline.timeline.chart import INHERITED_COLOR, Chart, ChartItem

_LaneMessage = (
    CallerWords
    | EndOfTurnPredicted
    | TurnCommitted
    | UncommittedTranscriptSaved
    | TurnAmended
    | Acknowledged
    | Interrupted
    | StateChanged
)
_COLORS_BY_STAGE = {"speaking": INHERITED_COLOR, "paused": "waiting", "ended": "neutral"}
_CAUSE_DESCRIPTIONS = {
    "caller": "the caller",
    "correction": "a late transcript",
    "application": "the application",
}


class TurnLane:
    """Draws each turn up to its commit, and markers for interruptions, backchannels and late transcripts."""

    def __init__(self, chart: Chart) -> None:
        self._chart = chart
        self._turn_bar: ChartItem | None = None
        self._agent_state: AgentState = "idle"

    def draw_message(self, message: _LaneMessage) -> None:
        """Update the chart for `message`."""
        chart = self._chart
        match message:
            case CallerWords(turn_id, text, stage):
                bar = self._update_turn_bar(turn_id, text)
                chart.start_phase(bar, _COLORS_BY_STAGE[stage])
                chart.add_step(bar, f"{stage}: {text}")
            case EndOfTurnPredicted(_, is_finished):
                if self._turn_bar:
                    prediction = "finished" if is_finished else "unfinished"
                    chart.add_step(self._turn_bar, f"the turn model says {prediction}")
            case TurnCommitted(turn_id, text) | UncommittedTranscriptSaved(turn_id, text):
                bar = self._update_turn_bar(turn_id, text)
                chart.add_step(
                    bar, "committed" if isinstance(message, TurnCommitted) else "kept, but no turn"
                )
                chart.end_bar(bar)
                self._turn_bar = None
            case TurnAmended(turn_id, text, needs_new_reply):
                label = f"turn {turn_id} amended: {text}"
                chart.add_marker("turn_events", "turn", "Late transcript", label, is_listed=needs_new_reply)
            case Acknowledged(text):
                chart.add_marker("turn_events", "turn", "Acknowledgement", f"no turn: {text}")
            case Interrupted():
                self._draw_interruption(message)
            case StateChanged(state):
                self._agent_state = state
            case _:
                assert_never(message)

    def _update_turn_bar(self, turn_id: int, text: str) -> ChartItem:
        if self._turn_bar is None:
            self._turn_bar = self._chart.add_bar("turns", "turn", "Turn", f"turn {turn_id}")
        self._turn_bar.list_text = text
        self._turn_bar.properties["Words"] = text
        return self._turn_bar

    def _draw_interruption(self, message: Interrupted) -> None:
        """Every turn starts with this broadcast, so it is drawn only if the agent was busy."""
        if message.cause == "caller" and self._agent_state in ("idle", "listening"):
            return
        label = f"interrupted by {_CAUSE_DESCRIPTIONS[message.cause]}"
        marker = self._chart.add_marker("turn_events", "interruption", "Interruption", label)
        marker.short_label = "interrupted"
        marker.spans_all_lanes = True
        marker.properties = {"The agent was": self._agent_state, "New epoch": str(message.epoch)}
