"""Fills a draft with text and tool calls, through as many LLM requests as its speculative reads need."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from typing import Any, assert_never

from msgspec.structs import replace

from cueline.actors.dependencies import ModelGateway
from cueline.actors.replies import chat_context
from cueline.actors.replies.context_window import ContextWindow
from cueline.actors.replies.conversation import Conversation
from cueline.actors.replies.draft import Draft, DraftEvent, GenerationMessage
from cueline.actors.replies.history import ToolCallBatch
from cueline.actors.replies.prefetch import LastReadCache, PrefetchedRequest
from cueline.actors.replies.tool_steps import ToolStepCounter
from cueline.actors.text import Words, has_words
from cueline.messages.agent import AgentConfig
from cueline.messages.chat import Request, ToolCall
from cueline.messages.replies import ContextPrepared, GenerationEnded, LlmRequestSent, LlmTextGenerated
from cueline.messages.session import ErrorOccurred
from cueline.messages.speech import ReplyComplete, ReplyText
from cueline.messages.tools import RunSpeculativeReads, SpeculativeReadsCompleted, SpeculativeReadsNeedCommit
from cueline.runtime.actor import Actor


class DraftGenerator:
    """The part of the Speculator that talks to the LLM. It sends and spawns on behalf of `actor`."""

    def __init__(
        self,
        actor: Actor[Any],
        *,
        models: ModelGateway,
        agent: AgentConfig,
        conversation: Conversation,
        tool_steps: ToolStepCounter,
    ) -> None:
        self._actor = actor
        self._models = models
        self._conversation = conversation
        self._tool_steps = tool_steps
        self._tool_call_ids = self._generate_tool_call_ids()
        self.last_reads = LastReadCache()
        self.needs_prewarm = False
        """Whether the history has text that no request has shown to the LLM."""
        self.set_agent(agent)

    def set_agent(self, agent: AgentConfig) -> None:
        """Build later requests for `agent`, and discard what was cached for the previous one."""
        self._agent = agent
        self.context_window = ContextWindow(agent)
        self._prepared_context = ""
        self._prepared_turn: tuple[int, Words] = (0, ())

    def start_generation(self, draft: Draft) -> None:
        """Send the first request of `draft`, after the `prepare` hook if the transcript is new to that."""
        conversation = self._conversation
        if self._agent.has_prepare_hook and self._prepared_turn != (conversation.turn_id, draft.user_words):
            hook = self._run_prepare_hook(draft.id, self._agent.number, conversation.turn_text)
            draft.task = self._actor.spawn(hook)
        else:
            self._send_request(draft)

    def handle_message(self, draft: Draft, message: GenerationMessage) -> None:
        """Apply output of the LLM, the `prepare` hook or a speculative read to `draft`."""
        match message:
            case LlmTextGenerated():
                self.append_text(draft, message.text)
            case GenerationEnded():
                self.end_generation(draft, message.tool_calls, failed=message.failed)
            case ContextPrepared():
                self._prepared_context = message.context
                self._prepared_turn = (self._conversation.turn_id, draft.user_words)
                self._send_request(draft)
            case SpeculativeReadsCompleted():
                if not draft.has_text:  # A step with a preamble is committed as it is.
                    draft.read_batches.append(ToolCallBatch.from_records(message.records))
                    self._send_request(draft)
            case SpeculativeReadsNeedCommit():
                if not draft.has_text:
                    draft.process_event(DraftEvent.READS_REQUESTED_COMMIT)
            case _:
                assert_never(message)

    def append_text(self, draft: Draft, text: str) -> None:
        """Add `text` to `draft`, and stream it to the SpeechQueue once the draft has a word."""
        draft.text += text
        if draft.has_text:
            self._actor.send(ReplyText(draft.id, text))
            if draft.is_playing:
                self._conversation.playing_messages[draft.id].text = draft.text
        elif has_words(text):
            draft.process_event(DraftEvent.TEXT_STARTED)
            draft.cancel_prefetch()
            self._actor.send(ReplyText(draft.id, draft.text))

    def end_generation(
        self, draft: Draft, tool_calls: Sequence[ToolCall] = (), *, failed: bool = False
    ) -> None:
        """Complete the current response of `draft`, and run its `tool_calls` if all are read-only."""
        draft.tool_calls = self.assign_tool_call_ids(tool_calls, draft.reserved_tool_call_ids)
        has_allowed_tool_calls = bool(draft.tool_calls) and draft.allows_tool_calls
        if not (draft.has_text or has_allowed_tool_calls):
            draft.process_event(DraftEvent.TEXT_STARTED)  # The SpeechQueue supplies the error phrase.
        draft.process_event(DraftEvent.GENERATION_ENDED)
        if draft.has_text:
            self._actor.send(ReplyComplete(draft.id, failed))
        if not (has_allowed_tool_calls or draft.verbatim_tool_call_ids):
            self._tool_steps.final_reply_id = draft.id
        if has_allowed_tool_calls and not draft.is_playing and self.are_speculative_reads(draft.tool_calls):
            self._run_speculative_reads(draft)

    def assign_tool_call_ids(
        self, tool_calls: Sequence[ToolCall], reserved_ids: Iterable[str] = ()
    ) -> tuple[ToolCall, ...]:
        """Return `tool_calls` with IDs that are unique in the session, using `reserved_ids` first."""
        ids = itertools.chain(reserved_ids, self._tool_call_ids)
        return tuple(replace(tool_call, id=next(ids)) for tool_call in tool_calls)

    def are_speculative_reads(self, tool_calls: Sequence[ToolCall]) -> bool:
        """Return whether all `tool_calls` may run before the commit. An unknown tool has no effects."""
        tools = self._agent.tools
        return all(
            tools[tool_call.name].can_run_speculatively for tool_call in tool_calls if tool_call.name in tools
        )

    def prewarm_prompt_cache(self) -> None:
        """Send the history to the LLM during playout, so that the next request finds it cached."""
        self.needs_prewarm = False
        agent = self._agent
        if not agent.supports_priming:
            return
        prefix, entry_count = self.context_window.render_prefix(self._conversation.history)
        entries = self._conversation.get_request_entries(entry_count, read_batches=())
        messages = chat_context.render_history(prefix, entries, self.context_window.max_result_chars)
        self._actor.spawn(self._models.prime(agent.number, Request(tuple(messages), agent.tool_specs)))

    def _generate_tool_call_ids(self) -> Iterator[str]:
        for number in itertools.count(1):
            tool_call_id = f"call{number:05}"
            if not self._conversation.history.has_tool_call(tool_call_id):
                yield tool_call_id

    def _run_speculative_reads(self, draft: Draft) -> None:
        turn_id = self._conversation.turn_id
        if not (draft.read_batches or draft.has_text) and self._conversation.pending_turn:
            self.last_reads.record_start(draft.id, turn_id)
        self._actor.send(RunSpeculativeReads(draft.id, turn_id, draft.tool_calls))

    def _send_request(self, draft: Draft) -> None:
        request = self._build_request(draft, draft.read_batches)
        draft.begin_request(allows_tool_calls=request.may_call)
        self.needs_prewarm = False
        self._actor.send(LlmRequestSent(draft.id, request))
        buffered_messages = draft.adopt_prefetch(request)
        if buffered_messages is not None:
            for message in buffered_messages:
                self.handle_message(draft, message)
            return
        draft.task = self._spawn_request(draft.id, request)
        if not draft.read_batches:
            self._prefetch_second_request(draft)

    def _prefetch_second_request(self, draft: Draft) -> None:
        predicted_batch = self.last_reads.predict_batch(self._conversation.turn_id, self._tool_call_ids)
        if predicted_batch is None:
            return
        request_id = f"{draft.id}-ahead"
        request = self._build_request(draft, [predicted_batch])
        self._actor.send(LlmRequestSent(request_id, request))
        draft.prefetch = PrefetchedRequest(
            id=request_id,
            request=request,
            tool_call_ids=list(predicted_batch.records),
            task=self._spawn_request(request_id, request),
        )

    def _build_request(self, draft: Draft, read_batches: Sequence[ToolCallBatch]) -> Request:
        agent = self._agent
        conversation = self._conversation
        allows_tool_calls = self._tool_steps.allows_tool_calls(agent.settings.max_rounds, len(read_batches))
        instructions = [self._prepared_context, *conversation.get_instructions(draft.reported_batches)]
        if agent.tool_specs and not allows_tool_calls:
            instructions.append(chat_context.NO_TOOL_CALLS_INSTRUCTION)
        prefix, entry_count = self.context_window.render_prefix(conversation.history)
        entries = conversation.get_request_entries(entry_count, read_batches)
        messages = chat_context.render_request(
            prefix, entries, instructions, self.context_window.max_result_chars
        )
        return Request(messages, agent.tool_specs, allows_tool_calls)

    def _spawn_request(self, request_id: str, request: Request) -> asyncio.Task[None]:
        stream = self._models.generate(self._agent.number, request)
        return self._actor.spawn(self._read_response(request_id, stream))

    async def _run_prepare_hook(self, draft_id: str, config_number: int, transcript: str) -> None:
        context = await self._models.prepare_context(config_number, transcript)
        self._actor.send_from_task(ContextPrepared(draft_id, context))

    async def _read_response(self, request_id: str, stream: AsyncIterator[str | ToolCall]) -> None:
        report = self._actor.send_from_task
        tool_calls = []
        try:
            async for delta in stream:
                if isinstance(delta, ToolCall):
                    tool_calls.append(delta)
                else:
                    report(LlmTextGenerated(request_id, delta))
        except Exception as error:
            report(GenerationEnded(request_id, failed=True))
            report(ErrorOccurred("llm", str(error)))
        else:
            report(GenerationEnded(request_id, tuple(tool_calls)))
