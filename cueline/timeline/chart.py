"""The data that the page draws: bars and markers, each on one track of a lane."""

from typing import Literal

from msgspec import Struct

Track = Literal[
    "agents",
    "session_events",
    "user_speech",
    "user_input",
    "turns",
    "turn_events",
    "committed_drafts",
    "dropped_drafts",
    "tool_calls",
    "synthesis",
    "utterances",
    "playout",
    "delays",
]
INHERITED_COLOR = ""
"""The color of a phase that follows the item's own `color`, even if that changes later."""


class ChartItem(Struct, omit_defaults=True):
    """A bar or a marker. The page's scripts read these fields by name."""

    track: Track
    color: str
    """The name of a color variable in the style sheet."""
    title: str
    label: str
    start_ms: int
    line_number: int
    """The line of the trace file at which the item starts."""
    end_ms: int | None = None
    short_label: str = ""
    """Replaces `label` where that does not fit."""
    is_marker: bool = False
    spans_all_lanes: bool = False
    """Whether the item concerns every actor, and is drawn as a vertical line too."""
    is_error: bool = False
    is_unfinished: bool = False
    list_text: str = ""
    """The text in the page's event list. If empty, the item is listed only in search results."""
    reply_id: str = ""
    """The draft or utterance that the item belongs to. Items of one reply are highlighted together."""
    phases: list[tuple[int, str]] = []
    """The start time and the color of each part of the bar after the first."""
    properties: dict[str, str] = {}
    steps: list[tuple[int, str]] = []
    """The time and the description of each step that the details panel lists."""
    delay_parts: dict[str, int] = {}
    """`ReplyTimed.parts`, for a reply delay."""
    delay_origin: str = ""
    """`ReplyTimed.since`, for a reply delay."""


class Chart:
    """Collects items. `time_ms` and `line_number` are those of the trace line that is being drawn."""

    def __init__(self) -> None:
        self.items: list[ChartItem] = []
        self.time_ms = 0
        self.line_number = 0

    def add_bar(
        self, track: Track, color: str, title: str, label: str = "", *, start_ms: int | None = None
    ) -> ChartItem:
        """Add and return an open bar that starts at `start_ms`, by default the current time."""
        bar = ChartItem(
            track=track,
            color=color,
            title=title,
            label=label,
            start_ms=self.time_ms if start_ms is None else start_ms,
            line_number=self.line_number,
        )
        self.items.append(bar)
        return bar

    def add_marker(
        self, track: Track, color: str, title: str, label: str, *, is_listed: bool = True
    ) -> ChartItem:
        """Add and return a marker at the current time."""
        marker = self.add_bar(track, color, title, label)
        marker.end_ms = self.time_ms
        marker.is_marker = True
        marker.list_text = label if is_listed else ""
        return marker

    def start_phase(self, bar: ChartItem, color: str, start_ms: int | None = None) -> None:
        """Draw `bar` in `color` from `start_ms`, by default the current time."""
        _, current_color = bar.phases[-1] if bar.phases else (bar.start_ms, INHERITED_COLOR)
        if color != current_color:
            bar.phases.append((self.time_ms if start_ms is None else start_ms, color))

    def add_step(self, item: ChartItem, description: str) -> None:
        """Add a step at the current time to the details of `item`."""
        item.steps.append((self.time_ms, description))

    def end_bar(self, bar: ChartItem, end_ms: int | None = None) -> None:
        """End `bar` at `end_ms`, by default the current time, but not before its start."""
        bar.end_ms = max(bar.start_ms, self.time_ms if end_ms is None else end_ms)

    def end_open_bars(self) -> None:
        """End each bar that is still open, and mark it as unfinished."""
        for item in self.items:
            if item.end_ms is None:
                item.is_unfinished = True
                self.end_bar(item)
