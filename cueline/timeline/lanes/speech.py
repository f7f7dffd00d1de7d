"""The SpeechQueue's lane."""

from typing import assert_never

from cueline.messages.session import Closing, Interrupted
from cueline.messages.speech import (
    AudioSynthesized,
    CancelUtterance,
    ReplyTruncated,
    SpeechEnded,
    SpeechProgressed,
    SpeechStarted,
    SynthesisEnded,
    SynthesisStarted,
)
from cueline.timeline.chart import Chart, ChartItem
from cueline.trace.format import Crashed

_SynthesisMessage = (
    SynthesisStarted | AudioSynthesized | SynthesisEnded | CancelUtterance | Interrupted | Closing | Crashed
)
_LaneMessage = _SynthesisMessage | SpeechStarted | SpeechProgressed | ReplyTruncated | SpeechEnded
_ClauseKey = tuple[str, int]  # the utterance id and the clause number
_TITLES_BY_KIND = {"reply": "Reply", "say": "Fixed words", "filler": "Filler"}


class SpeechLane:
    """Draws the synthesis of each clause, and the utterance that is playing."""

    def __init__(self, chart: Chart) -> None:
        self._chart = chart
        self._synthesis_bars: dict[_ClauseKey, ChartItem] = {}
        self._open_synthesis_bars: dict[_ClauseKey, ChartItem] = {}
        self._utterance_bar: ChartItem | None = None

    def draw_message(self, message: _LaneMessage) -> None:
        """Update the chart for `message`."""
        bar = self._utterance_bar
        match message:
            case SpeechStarted(utterance_id, kind):
                title = _TITLES_BY_KIND[kind]
                self._utterance_bar = self._chart.add_bar("utterances", "speech", title, title.lower())
                self._utterance_bar.reply_id = utterance_id
            case SpeechProgressed(_, text):
                if bar:
                    bar.list_text = text
                    bar.properties["Begun"] = text
            case ReplyTruncated(utterance_id):
                self._end_cancelled_synthesis(utterance_id)
                if bar:
                    self._chart.add_step(bar, "gone stale, so it stops at the end of this sentence")
            case SpeechEnded():
                self._draw_speech_end(message)
                self._end_cancelled_synthesis(message.utterance)
            case _:
                self._draw_synthesis(message)

    def _draw_speech_end(self, message: SpeechEnded) -> None:
        bar = self._utterance_bar
        if bar is None or bar.reply_id != message.utterance:
            label = f"{message.utterance}: never played"
            self._chart.add_marker("utterances", "dropped", _TITLES_BY_KIND[message.kind], label)
            return
        self._utterance_bar = None
        self._chart.end_bar(bar)
        bar.list_text = message.heard
        bar.properties["Heard"] = message.heard
        if message.ending == "finished":
            bar.properties.pop("Begun", None)
        else:
            bar.label += f": {message.ending}"
            bar.list_text += f" … ({message.ending})"
        if message.ending == "failed":
            bar.color = "error"
            bar.is_error = True

    def _draw_synthesis(self, message: _SynthesisMessage) -> None:
        match message:
            case SynthesisStarted(utterance_id, clause_number, text):
                self._start_synthesis_bar(utterance_id, clause_number, text)
            case AudioSynthesized(utterance_id, clause_number):
                bar = self._synthesis_bars.get((utterance_id, clause_number))
                if bar and not bar.steps:
                    self._chart.add_step(bar, "first audio")
            case SynthesisEnded(utterance_id, clause_number, has_failed):
                self._open_synthesis_bars.pop((utterance_id, clause_number), None)
                if bar := self._synthesis_bars.pop((utterance_id, clause_number), None):
                    bar.color = "error" if has_failed else "speech"
                    bar.title = "Synthesis, failed" if has_failed else "Synthesis"
                    self._chart.end_bar(bar)
            case CancelUtterance(utterance_id):
                self._end_cancelled_synthesis(utterance_id)
            case Interrupted() | Closing() | Crashed():
                self._end_cancelled_synthesis()
            case _:
                assert_never(message)

    def _start_synthesis_bar(self, utterance_id: str, clause_number: int, text: str) -> None:
        key = (utterance_id, clause_number)
        if key in self._open_synthesis_bars:  # a `say()` may be sent again after a crash
            self._end_cancelled_synthesis(utterance_id)
        bar = self._chart.add_bar("synthesis", "dropped", "Synthesis, unfinished", f"TTS: {text}")
        bar.reply_id = utterance_id
        bar.short_label = text
        self._synthesis_bars[key] = bar
        self._open_synthesis_bars[key] = bar

    def _end_cancelled_synthesis(self, utterance_id: str | None = None) -> None:
        """End the open bars of `utterance_id`, or of every utterance.

        No message reports a cancelled synthesis. If one does continue, `SynthesisEnded` extends its bar.
        """
        for key in list(self._open_synthesis_bars):
            if utterance_id is None or key[0] == utterance_id:
                self._chart.end_bar(self._open_synthesis_bars.pop(key))
