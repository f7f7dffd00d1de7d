"""Builds a chart by passing each message in a trace to the lanes that draw it."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, get_args, get_type_hints

import msgspec

from cueline.messages.base import Message
from cueline.timeline.chart import Chart
from cueline.timeline.lanes.audio import PlayoutLane
from cueline.timeline.lanes.drafts import DraftLane
from cueline.timeline.lanes.latency import LatencyLane
from cueline.timeline.lanes.session import SessionLane
from cueline.timeline.lanes.speech import SpeechLane
from cueline.timeline.lanes.tools import ToolLane
from cueline.timeline.lanes.turns import TurnLane
from cueline.timeline.lanes.user import UserLane
from cueline.trace.encoding import decode_message, iter_migrated_lines
from cueline.trace.format import Recording, TraceError

_LANE_CLASSES = (SessionLane, UserLane, TurnLane, DraftLane, ToolLane, SpeechLane, PlayoutLane, LatencyLane)

type _Subscription = tuple[type[Message], Callable[[Any], None]]


def build_chart(recording: Recording) -> Chart:
    """Return the chart of `recording`. Raises `TraceError` if a message that is drawn cannot be decoded."""
    chart = Chart()
    subscriptions_by_tag = _create_lanes(chart)
    for line_number, line in iter_migrated_lines(recording):
        chart.line_number = line_number
        chart.time_ms = line.at
        for message_type, draw_message in subscriptions_by_tag[line.message["type"]]:
            try:
                message = decode_message(line.message, message_type)
            except msgspec.ValidationError as error:
                raise TraceError(f"{recording.path}: line {line_number} cannot be drawn: {error}") from None
            draw_message(message)
    chart.time_ms = max((line.at for line in recording.lines), default=0)
    chart.end_open_bars()
    return chart


def _create_lanes(chart: Chart) -> defaultdict[str, list[_Subscription]]:
    """As with an actor, the annotation of a lane's `draw_message` is the union of the messages it gets."""
    subscriptions_by_tag = defaultdict[str, list[_Subscription]](list)
    for lane_class in _LANE_CLASSES:
        draw_message = lane_class(chart).draw_message
        for message_type in get_args(get_type_hints(draw_message)["message"]):
            subscriptions_by_tag[message_type.__struct_config__.tag].append((message_type, draw_message))
    return subscriptions_by_tag
