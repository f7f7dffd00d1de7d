"""Turns the items of one LLM response into text for the actors and a list of tool calls."""

import re

from msgspec.structs import astuple

from cueline.actors.speech.markdown import MarkdownFilter
from cueline.actors.text import has_words
from cueline.messages.chat import ToolCall
from cueline.providers._output.filter import OutputFilter
from cueline.providers._output.surrogates import SurrogateDecoder
from cueline.providers.failover.llm_progress import ProgressMonitor
from cueline.providers.failover.retry_deduplication import RetryDeduplicator
from cueline.runtime.serialization import repair_tool_call

_UNCLOSED_TAG = re.compile(r"(?:\[(?:[^\W\d][^\[\]\n]{0,60})?|</?(?:[a-zA-Z][^<>\n]{0,120})?)\s*\Z")
_TRUNCATED_TAG = re.compile(r"(?:\[[a-z]*|</?[a-z-]*(?:\s+[\w:-]+=.*)?)\s*")
"""What is left of a tag at the end of a response. Other unclosed brackets are ordinary text."""


class ResponseReader:
    """Emits no text until some of it is speakable, so a response of markup alone counts as empty."""

    def __init__(self, output_filter: OutputFilter, monitor: ProgressMonitor, previous_text: str) -> None:
        """`previous_text` is what earlier attempts at the same request have emitted."""
        self.tool_calls: list[ToolCall] = []
        self.has_speech = False
        self._output_filter = output_filter
        self._monitor = monitor
        self._decoder = SurrogateDecoder()
        self._deduplicator = RetryDeduplicator(previous_text)
        self._markdown_filter = MarkdownFilter()
        self._buffered_text = ""

    def read_item(self, item: str | ToolCall) -> str | None:
        """Return the text to emit, or None. An empty string makes the SpeechQueue flush its buffer."""
        if isinstance(item, ToolCall):
            if not all(isinstance(field, str) for field in astuple(item)):
                raise TypeError("every field of a ToolCall must be a str, with `arguments` as JSON text")
            self._monitor.record_tool_call(item)
            self.tool_calls.append(repair_tool_call(item))
            return ""
        if not item:
            self._monitor.record_activity()
            return ""
        text = self._output_filter.feed(self._decoder.decode(item))
        text = self._skip_repeated_text(text)
        if has_words(self._markdown_filter.feed(text)):
            self.has_speech = True
            self._monitor.record_progress()
        elif has_words(item):
            self._monitor.record_activity()
        else:
            self._monitor.check_deadlines()
        return self._release_text(text) or None

    def finish(self) -> str:
        """Return the remaining text, after the stream has ended without an error."""
        text = self._output_filter.finish()
        if self.tool_calls:
            text += self._output_filter.text_after_tool_call
        text = self._skip_repeated_text(text) + self._deduplicator.flush_text()
        if has_words(self._markdown_filter.feed(text) + self._markdown_filter.finish()):
            self.has_speech = True
        text = self._release_text(text)
        if self.has_speech and not _TRUNCATED_TAG.fullmatch(self._buffered_text):
            text += self._buffered_text
        return text

    def _skip_repeated_text(self, text: str) -> str:
        return self._deduplicator.filter_text(text) if text else ""

    def _release_text(self, text: str) -> str:
        """Buffer an unclosed tag too, so that no part of it is spoken if the stream fails inside it."""
        text = self._buffered_text + text
        if not self.has_speech:
            self._buffered_text = text
            return ""
        unclosed_tag = _UNCLOSED_TAG.search(text) if "[" in text or "<" in text else None
        end = unclosed_tag.start() if unclosed_tag else len(text)
        self._buffered_text = text[end:]
        return text[:end]
