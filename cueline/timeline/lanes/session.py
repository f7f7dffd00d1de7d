"""The lane of the session as a whole."""

from typing import assert_never

from cueline.messages.agent import AgentChanged, AgentConfigChanged
from cueline.messages.journal import ActorsStarted
from cueline.messages.session import Closed, ErrorOccurred, LoopBlocked, Resumed
from cueline.timeline.chart import Chart, ChartItem
from cueline.trace.format import Crashed

_LaneMessage = (
    ActorsStarted
    | AgentConfigChanged
    | AgentChanged
    | Crashed
    | ErrorOccurred
    | LoopBlocked
    | Resumed
    | Closed
)


class SessionLane:
    """Draws the active agent, handoffs, resumes and errors."""

    def __init__(self, chart: Chart) -> None:
        self._chart = chart
        self._agent_bar: ChartItem | None = None
        self._crash_error_message = ""  # the `ErrorOccurred` that repeats the last crash is not drawn

    def draw_message(self, message: _LaneMessage) -> None:
        """Update the chart for `message`."""
        chart = self._chart
        match message:
            case ActorsStarted(agent_config) | AgentConfigChanged(agent_config):
                self._draw_active_agent(agent_config.name or "unnamed agent")
            case AgentChanged(name):
                label = f"handed to {name or 'another agent'}"
                marker = chart.add_marker("session_events", "agent", "Handoff", label)
                marker.spans_all_lanes = True
            case Crashed(component_name, error):
                marker = self._add_error_marker("Crash", f"{component_name} crashed: {error}")
                marker.spans_all_lanes = True
                self._crash_error_message = f"{component_name}: {error}"
            case ErrorOccurred(source, error_message):
                if error_message != self._crash_error_message:
                    self._add_error_marker("Error", f"{source} error: {error_message}")
            case LoopBlocked(component_name, duration_ms):
                label = f"{component_name} blocked the loop for {duration_ms} ms"
                bar = self._add_error_marker("Blocked loop", label)
                bar.start_ms = chart.time_ms - max(0, duration_ms)
                bar.is_marker = False
            case Resumed(cause):
                if cause == "session":
                    chart.add_marker("session_events", "agent", "Resumed", "resumed from its journal")
            case Closed(reason):
                if reason == "error":
                    self._add_error_marker("Closed", "closed by an error")
                if self._agent_bar:
                    self._agent_bar.properties["Closed by"] = reason
                    chart.end_bar(self._agent_bar)
            case _:
                assert_never(message)

    def _draw_active_agent(self, name: str) -> None:
        if self._agent_bar and self._agent_bar.label == name:
            return
        if self._agent_bar:
            self._chart.end_bar(self._agent_bar)
        self._agent_bar = self._chart.add_bar("agents", "neutral", "Agent", name)

    def _add_error_marker(self, title: str, label: str) -> ChartItem:
        marker = self._chart.add_marker("session_events", "error", title, label)
        marker.is_error = True
        return marker
