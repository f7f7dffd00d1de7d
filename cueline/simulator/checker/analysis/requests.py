"""Indexes the LLM requests, and the tool message that each request had for each tool call."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import compress, count
from operator import ne

from cueline.messages.chat import ChatMessage
from cueline.simulator.checker.analysis.intervals import get_end_or_infinity
from cueline.simulator.checker.record import ObservedRequest


@dataclass(eq=False)
class Generation:
    """One LLM request, with its retries."""

    index: int
    attempts: list[ObservedRequest]
    first_changed_index: int = 0
    """The index of the first message that differs from the previous request's."""
    changed_ids: list[str] = field(default_factory=list)
    """The tool calls whose tool message was added, changed or removed since the previous request."""
    running_ids: frozenset[str] = frozenset()
    """The tool calls whose status in this request is `running`."""

    @property
    def start_ms(self) -> int:
        """The start of the first attempt."""
        return self.attempts[0].start

    @property
    def end_ms(self) -> float:
        """The end of the last attempt, or infinity if it never ended."""
        return get_end_or_infinity(self.attempts[-1].end)

    @property
    def agent(self) -> str | None:
        """The name of the agent whose LLM received the request."""
        return self.attempts[0].agent

    @property
    def allows_tool_calls(self) -> bool:
        """Whether the request lets the LLM call tools."""
        return self.attempts[0].request.may_call

    @property
    def messages(self) -> Sequence[ChatMessage]:
        """The chat context of the first attempt."""
        return self.attempts[0].request.messages

    @property
    def is_finished(self) -> bool:
        """Whether the stream of the last attempt ended normally."""
        return self.attempts[-1].is_finished


def count_shared_messages(first: Sequence[ChatMessage], second: Sequence[ChatMessage]) -> int:
    """Return the length of the common prefix of `first` and `second`."""
    differing_indexes = compress(count(), map(ne, first, second, strict=False))
    return next(differing_indexes, min(len(first), len(second)))


def index_tool_messages(messages: Sequence[ChatMessage]) -> dict[str, ChatMessage]:
    """Return the tool messages among `messages`, by tool call id."""
    return {message.call_id: message for message in messages if message.role == "tool"}


class RequestIndex:
    """The generations of a session. Each request repeats most of the previous one, so this stores diffs."""

    def __init__(self, attempts: Sequence[ObservedRequest]) -> None:
        self.generations: list[Generation] = []
        self._changes_by_id = defaultdict[str, list[tuple[int, ChatMessage | None]]](list)
        for attempt in attempts:
            if attempt.is_retry:
                self.generations[-1].attempts.append(attempt)
            else:
                self._add_generation(attempt)

    def get_tool_message(self, tool_call_id: str | None, generation: Generation) -> ChatMessage | None:
        """Return the tool message for `tool_call_id` in the request of `generation`, if it has one."""
        changes = self._changes_by_id.get(tool_call_id or "", [])
        change_count = bisect_right(changes, generation.index, key=lambda change: change[0])
        return changes[change_count - 1][1] if change_count else None

    def iter_versions(
        self, tool_call_id: str | None, first_index: int
    ) -> Iterator[tuple[ChatMessage | None, Generation, Generation]]:
        """Yield each version of a tool message, with the first and the last generation that had it.

        Generations before `first_index` are skipped. The version is None where the message is absent.
        """
        changes = [(0, None), *self._changes_by_id.get(tool_call_id or "", [])]
        next_indexes = [*(index for index, _ in changes[1:]), len(self.generations)]
        for (index, message), next_index in zip(changes, next_indexes, strict=True):
            start_index = max(index, first_index)
            if start_index < next_index:
                yield message, self.generations[start_index], self.generations[next_index - 1]

    def _add_generation(self, attempt: ObservedRequest) -> None:
        generation = Generation(len(self.generations), [attempt])
        previous = self.generations[-1] if self.generations else None
        previous_messages = previous.messages if previous else ()
        shared_count = count_shared_messages(previous_messages, generation.messages)
        generation.first_changed_index = shared_count
        old_messages = index_tool_messages(previous_messages[shared_count:])
        new_messages = index_tool_messages(generation.messages[shared_count:])
        running_ids = set(previous.running_ids if previous else ())
        for tool_call_id in old_messages | new_messages:
            message = new_messages.get(tool_call_id)
            if message != old_messages.get(tool_call_id):
                self._changes_by_id[tool_call_id].append((generation.index, message))
                generation.changed_ids.append(tool_call_id)
                running_ids.discard(tool_call_id)
                if message and message.status == "running":
                    running_ids.add(tool_call_id)
        generation.running_ids = frozenset(running_ids)
        self.generations.append(generation)
