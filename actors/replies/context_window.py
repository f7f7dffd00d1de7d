"""Limits how much of the history a request contains.

Stable entries are rendered once. When they exceed the limit, the older half is evicted in one step. Between
evictions, every request starts with the previous request's prefix, so a provider's prompt cache applies.
"""

from collections.abc import Sequence

from cueline.actors.replies import chat_context
from cueline.actors.replies.history import History
from cueline.actors.truncation import get_result_limit
from cueline.messages.agent import AgentConfig
from cueline.messages.chat import ChatMessage

_MESSAGE_OVERHEAD_CHARS = 20
"""Approximately what a chat template adds to each message."""


class ContextWindow:
    """The cached request prefix of one agent."""

    def __init__(self, agent: AgentConfig) -> None:
        self.max_result_chars = get_result_limit(agent.context_chars)
        self._max_chars = agent.context_chars
        self._max_chars_after_eviction = agent.context_chars // 2
        self._max_retained_write_chars = agent.context_chars // 4
        self._read_tool_names = {name for name, tool in agent.tools.items() if tool.kind == "read"}
        self._instructions = [ChatMessage("system", agent.instructions)] if agent.instructions else []
        self._history_revision: int | None = None
        self._clear_cache()

    def render_prefix(self, history: History) -> tuple[list[ChatMessage], int]:
        """Return the first messages of a request, and the number of history entries that they cover."""
        if history.revision != self._history_revision:
            self._history_revision = history.revision
            self._clear_cache()
        stable_count = history.count_stable_entries(self._entry_count)
        for entry in history.entries[self._entry_count : stable_count]:
            # A batch may absorb the last message as its preamble, so that message is counted again.
            last_index = max(0, len(self._recent_messages) - 1)
            self._char_count -= _count_chars(self._recent_messages[last_index:])
            chat_context.append_entry(self._recent_messages, entry, self.max_result_chars)
            self._char_count += _count_chars(self._recent_messages[last_index:])
            self._entry_count += 1
            if self._char_count > self._max_chars:
                self._evict_old_messages()
        prefix = self._system_messages.copy()
        if self._has_evicted:
            prefix.append(ChatMessage("system", chat_context.EVICTION_INSTRUCTION))
        for exchange in self._write_exchanges:
            prefix += exchange
        prefix += self._recent_messages
        return prefix, self._entry_count

    def _clear_cache(self) -> None:
        self._system_messages = self._instructions.copy()
        self._write_exchanges: list[list[ChatMessage]] = []
        """Old writes that are retained: each is an assistant message followed by its tool results."""
        self._recent_messages: list[ChatMessage] = []
        self._entry_count = 0
        self._char_count = 0
        self._has_evicted = False
        self.evicted_tool_call_ids: tuple[str, ...] = ()
        """The writes that requests no longer contain."""

    def _evict_old_messages(self) -> None:
        split_index = self._find_split_index()
        old_messages = self._recent_messages[:split_index]
        del self._recent_messages[:split_index]
        for index, message in enumerate(old_messages):
            if message.role == "system":
                self._system_messages.append(message)
            else:
                self._has_evicted = True
            if any(tool_call.name not in self._read_tool_names for tool_call in message.calls):
                self._write_exchanges.append(old_messages[index : index + 1 + len(message.calls)])
        while self._count_write_chars() > self._max_retained_write_chars:
            assistant_message = self._write_exchanges.pop(0)[0]
            self.evicted_tool_call_ids += tuple(tool_call.id for tool_call in assistant_message.calls)
        self._char_count = _count_chars(self._recent_messages) + self._count_write_chars()

    def _find_split_index(self) -> int:
        """Split only before a user message, which never separates a tool call from its result."""
        split_index = 0
        remaining_chars = _count_chars(self._recent_messages)
        for index, message in enumerate(self._recent_messages):
            if message.role == "user":
                split_index = index
                if remaining_chars <= self._max_chars_after_eviction:
                    break
            remaining_chars -= _count_chars([message])
        return split_index

    def _count_write_chars(self) -> int:
        return sum(map(_count_chars, self._write_exchanges))


def _count_chars(messages: Sequence[ChatMessage]) -> int:
    char_count = 0
    for message in messages:
        char_count += _MESSAGE_OVERHEAD_CHARS + len(message.content)
        char_count += sum(len(tool_call.arguments) for tool_call in message.calls)
    return char_count
