"""The Speculator's lane."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import assert_never

from cueline.messages.chat import ToolCall
from cueline.messages.replies import (
    CommitQuery,
    ContextPrepared,
    DraftDropped,
    DraftStarted,
    GenerationEnded,
    ReplyCommitted,
)
from cueline.messages.speech import ReplyText
from cueline.messages.tools import SpeculativeReadsCompleted
from cueline.timeline.chart import Chart, ChartItem
from cueline.trace.encoding import SummarizedRequestMessage
from cueline.trace.format import Crashed

_ProgressMessage = (
    ContextPrepared
    | SummarizedRequestMessage
    | ReplyText
    | GenerationEnded
    | SpeculativeReadsCompleted
    | CommitQuery
)
_LaneMessage = DraftStarted | _ProgressMessage | ReplyCommitted | DraftDropped | Crashed
_DROP_DESCRIPTIONS = {
    "new words": "The caller's words changed after it began.",
    "interrupted": "An interruption came before it was committed.",
    "stale": "A tool's outcome, or the agent, changed after it began.",
    "superseded": "Something else was to be said first.",
    "closing": "The call ended.",
    "crash": "The actors crashed and were rebuilt.",
}


@dataclass
class _Draft:
    bar: ChartItem
    text: str = ""
    is_committed: bool = False
    tool_labels: dict[str, str] = field(default_factory=dict)  # by the tool call's name and arguments

    def add_tool_calls(self, tool_calls: Iterable[ToolCall]) -> None:
        for tool_call in tool_calls:
            self.tool_labels[f"{tool_call.name} {tool_call.arguments}"] = f"{tool_call.name}()"
            self.bar.properties["Calls"] = "\n".join(self.tool_labels)


class DraftLane:
    """Draws each draft, and whether it was committed or why it was dropped.

    The Speculator has one draft at a time, and continues to generate it after the commit.
    """

    def __init__(self, chart: Chart) -> None:
        self._chart = chart
        self._draft: _Draft | None = None

    def draw_message(self, message: _LaneMessage) -> None:
        """Update the chart for `message`."""
        if isinstance(message, DraftStarted):
            self._draft = _Draft(self._chart.add_bar("committed_drafts", "neutral", "Draft", "undecided"))
            self._draft.bar.reply_id = message.draft_id
            return
        draft = self._draft
        if draft is None:
            return
        match message:
            case DraftDropped(reason):
                self._draw_drop(draft.bar, reason)
            case Crashed():
                if draft.bar.end_ms is None:
                    self._draw_drop(draft.bar, "crash")
            case ReplyCommitted():
                draft.is_committed = True
                draft.bar.color = "success"
                draft.bar.title = "Draft, used"
                self._chart.add_step(draft.bar, "committed")
                self._extend_committed_bar(draft)
            case _:
                draft_id = message.utterance_id if isinstance(message, ReplyText) else message.draft_id
                if draft_id == draft.bar.reply_id:
                    self._draw_progress(draft, message)

    def _draw_progress(self, draft: _Draft, message: _ProgressMessage) -> None:
        chart = self._chart
        bar = draft.bar
        match message:
            case ContextPrepared(_, context):
                bar.properties["Prepared"] = context
                chart.add_step(bar, "prepare returned")
            case SummarizedRequestMessage(_, request):
                for last_message in request.last_messages:
                    bar.properties["Request ends"] = f"{last_message.role}: {last_message.content}"
                suffix = "" if request.may_call else ", calls forbidden"
                chart.add_step(bar, f"asked the model (messages: {request.message_count}{suffix})")
            case ReplyText(_, text):
                if not draft.text:
                    chart.add_step(bar, "first words")
                draft.text += text
                bar.properties["Text"] = draft.text
            case GenerationEnded(_, tool_calls, has_failed):
                draft.add_tool_calls(tool_calls)
                chart.add_step(bar, "the model failed" if has_failed else "the model finished")
            case SpeculativeReadsCompleted():
                chart.add_step(bar, "its reads returned")
            case CommitQuery():
                draft.add_tool_calls(message.tool_calls)
                chart.add_step(bar, f"asked to commit, at ledger version {message.ledger_version}")
            case _:
                assert_never(message)
        if draft.is_committed:
            self._extend_committed_bar(draft)

    def _extend_committed_bar(self, draft: _Draft) -> None:
        draft.bar.short_label = draft.text.strip() or ", ".join(draft.tool_labels.values()) or "no words"
        draft.bar.label = f"used: {draft.bar.short_label}"
        self._chart.end_bar(draft.bar)

    def _draw_drop(self, bar: ChartItem, reason: str) -> None:
        bar.track = "dropped_drafts"
        bar.color = "dropped"
        bar.title = "Draft, dropped"
        bar.label = f"dropped: {reason}"
        bar.short_label = reason
        bar.list_text = bar.label
        bar.properties = {"Why": _DROP_DESCRIPTIONS.get(reason, reason), **bar.properties}
        self._chart.add_step(bar, "dropped")
        self._chart.end_bar(bar)
        self._draft = None
