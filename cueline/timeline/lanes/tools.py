"""The ToolExecutor's lane."""

from typing import assert_never

from cueline.messages.chat import ToolCall
from cueline.messages.journal import ActorsStarted
from cueline.messages.session import Closed
from cueline.messages.tools import (
    CallChanged,
    IntentStored,
    ToolCallRecord,
    ToolEnded,
    ToolIntentDeclared,
    ToolStarted,
)
from cueline.timeline.chart import INHERITED_COLOR, Chart, ChartItem
from cueline.trace.format import Crashed

_LaneMessage = (
    CallChanged
    | ToolStarted
    | ToolEnded
    | ToolIntentDeclared
    | IntentStored
    | ActorsStarted
    | Crashed
    | Closed
)
_COLORS_BY_STATE = {
    "queued": "tool",
    "running": "tool",
    "done": "tool",
    "failed": "error",
    "unknown": "error",
}


class ToolLane:
    """Draws each tool call from its admission to its result, and the speculative reads of drafts."""

    def __init__(self, chart: Chart) -> None:
        self._chart = chart
        self._bars: dict[str, ChartItem] = {}  # by tool call id
        self._bars_lost_in_crash: dict[str, ChartItem] = {}  # by tool call id
        self._running_bars: dict[int, ChartItem] = {}  # by execution id
        self._speculative_bars: dict[tuple[str, str], ChartItem] = {}  # by tool name and arguments

    def draw_message(self, message: _LaneMessage) -> None:
        """Update the chart for `message`."""
        match message:
            case CallChanged(record):
                self._draw_record(record)
            case ToolStarted(execution_id, tool_call, draft_id):
                bar = self._bars.get(tool_call.id) or self._add_speculative_bar(tool_call)
                bar.reply_id = draft_id
                self._running_bars[execution_id] = bar
            case ToolEnded(execution_id, end_reason, output):
                description = "was cancelled" if end_reason == "cancelled" else end_reason
                self._end_execution(execution_id, description, output, is_error=end_reason == "raised")
            case ActorsStarted():
                for execution_id in message.abandoned_execution_ids:
                    self._end_execution(execution_id, "was abandoned in a crash")
            case Crashed():
                self._discard_unjournaled_bars()
            case Closed():
                for execution_id in list(self._running_bars):
                    self._end_execution(execution_id, "was abandoned at the close")
            case ToolIntentDeclared(tool_call_id):
                self._add_step(tool_call_id, "cleared to start")
            case IntentStored(tool_call_id, has_succeeded):
                self._add_step(tool_call_id, "intent stored" if has_succeeded else "intent not stored")
            case _:
                assert_never(message)

    def _add_step(self, tool_call_id: str, description: str) -> None:
        if bar := self._bars.get(tool_call_id):
            self._chart.add_step(bar, description)

    def _add_bar(self, tool_call: ToolCall) -> ChartItem:
        bar = self._chart.add_bar("tool_calls", "tool", "Tool call")
        bar.properties = {"Call": tool_call.id, "Arguments": tool_call.arguments}
        self._bars[tool_call.id] = bar
        return bar

    def _add_speculative_bar(self, tool_call: ToolCall) -> ChartItem:
        bar = self._add_bar(tool_call)
        bar.color = "dropped"
        bar.label = f"{tool_call.name}: read for a draft, unused"
        self._chart.add_step(bar, "started inside a draft")
        self._speculative_bars[tool_call.name, tool_call.arguments] = bar
        return bar

    def _end_execution(
        self, execution_id: int, description: str, output: str = "", *, is_error: bool = False
    ) -> None:
        if bar := self._running_bars.pop(execution_id, None):
            self._chart.add_step(bar, f"its body {description}")
            self._chart.end_bar(bar)
            if output:
                bar.properties["Error" if is_error else "Output"] = output

    def _discard_unjournaled_bars(self) -> None:
        """The restarted actors do not know a tool call that had not reached the journal, and reuse its id."""
        for tool_call_id, bar in list(self._bars.items()):
            if bar.end_ms is None and bar not in self._running_bars.values():
                bar.color = "dropped"
                bar.label += ", lost in a crash"
                self._chart.end_bar(bar)
                self._bars_lost_in_crash[tool_call_id] = self._bars.pop(tool_call_id)
            elif not bar.list_text:  # a speculative read
                del self._bars[tool_call_id]
        self._speculative_bars.clear()

    def _find_bar(self, record: ToolCallRecord) -> ChartItem | None:
        tool_call = record.call
        speculative_bar = self._speculative_bars.pop((tool_call.name, tool_call.arguments), None)
        lost_bar = self._bars_lost_in_crash.pop(tool_call.id, None) if record.state == "dropped" else None
        if tool_call.id in self._bars:
            return self._bars[tool_call.id]
        if speculative_bar and record.state != "queued":
            return speculative_bar  # a later draft has reused the read, under a new id
        return lost_bar

    def _draw_record(self, record: ToolCallRecord) -> None:
        chart = self._chart
        tool_call = record.call
        bar = self._find_bar(record) or self._add_bar(tool_call)
        self._bars[tool_call.id] = bar
        bar.color = _COLORS_BY_STATE.get(record.state, "dropped")
        if record.in_flight:
            is_waiting = record.state == "queued" or record.is_awaiting_input
            chart.start_phase(bar, "waiting" if is_waiting else INHERITED_COLOR)
        elif record.state == "unknown":  # the tool task may continue, and return a late result
            chart.start_phase(bar, "error")
        is_late = bar.is_error and record.state != "unknown"
        bar.label = f"{tool_call.name}: {record.state}{', late' if is_late else ''}"
        bar.list_text = f"{bar.label}  {tool_call.arguments}"
        if bar.color == "error":
            bar.is_error = True
        chart.add_step(bar, "waiting for the caller" if record.is_awaiting_input else record.state)
        properties = {
            "Output": record.output,
            "Exact words": record.verbatim_text,
            "Repeats": "\n".join(record.duplicate_arguments),
        }
        bar.properties |= {name: value for name, value in properties.items() if value}
        if not record.in_flight and bar.end_ms is None:
            chart.end_bar(bar)
