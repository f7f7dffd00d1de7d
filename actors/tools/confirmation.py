"""Decides whether the user has heard a confirmation prompt and is now answering it.

A confirmed write takes two tool calls. The first ends as `unconfirmed`, and makes the agent speak the prompt.
The second has the same arguments, comes in the turn that answers the prompt, and is the one that runs.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Literal

from cueline.actors.agreement import is_confirmation
from cueline.actors.speech.markdown import get_spoken_text
from cueline.actors.text import contains_phrase, is_question, normalize_words
from cueline.actors.tools import result_text
from cueline.actors.tools.input_requests import InputRequests
from cueline.actors.tools.ledger import ToolExecution
from cueline.actors.tools.scheduler import ToolScheduler
from cueline.messages.base import Message
from cueline.messages.journal import ActorsStarted
from cueline.messages.language import Language
from cueline.messages.session import Gates
from cueline.messages.speech import SpeechEnded, SpeechStarted
from cueline.messages.tool_input import InputRequested, InputResolution, InputResolved
from cueline.messages.tools import ToolCallRecord

_PromptState = Literal["invalid", "playing", "barged_in", "played", "answering"]
_PromptEvent = Literal["playout_completed", "playout_truncated", "turn_started", "other_speech_started"]

# A prompt enters `playing` when its reply is committed. Only in `answering` can the user agree to it.
# An event with no row leaves the state unchanged.
_TRANSITIONS: dict[tuple[_PromptState, _PromptEvent], _PromptState] = {
    ("playing", "playout_completed"): "played",
    ("playing", "playout_truncated"): "invalid",
    ("playing", "turn_started"): "barged_in",
    ("barged_in", "playout_completed"): "answering",
    ("barged_in", "playout_truncated"): "invalid",
    ("barged_in", "turn_started"): "invalid",
    ("played", "turn_started"): "answering",
    ("played", "other_speech_started"): "invalid",  # a "yes" might answer that speech
    ("answering", "turn_started"): "invalid",
}


class Confirmations:
    """A prompt is valid for one turn, if it was played to its end and no other speech followed it."""

    def __init__(
        self, send: Callable[[Message], None], scheduler: ToolScheduler, input_requests: InputRequests
    ) -> None:
        self._send = send
        self._scheduler = scheduler
        self._input_requests = input_requests
        self._unplayed: dict[str, InputRequested] = {}  # by tool call id
        self._due_keys: set[str] = set()
        """The deduplication keys of the unplayed prompts that no interruption has followed."""
        self._current: dict[str, InputRequested] = {}  # by deduplication key
        self._utterance_id = ""
        self._state: _PromptState = "invalid"
        self._is_voice_active = False
        self._is_speech_gate_open = True
        self._may_transcript_predate_prompt = False
        self._is_closed = False

    def request(self, execution: ToolExecution, prompt: str, language: Language) -> None:
        """Move the queued `execution` to `awaiting_input`. The Speculator speaks its `verbatim_text`."""
        request = InputRequested(
            request_id=f"confirmation-{execution.tool_call.id}",
            kind="confirmation",
            tool_call_id=execution.tool_call.id,
            prompt=prompt,
            deduplication_key=execution.deduplication_key,
        )
        execution.verbatim_text = prompt if is_question(prompt) else f"{prompt}\n{language.is_that_right}"
        self._scheduler.finish(execution, "awaiting_input", result_text.UNCONFIRMED)
        self._open_request(request, execution)
        self._announce_request(request)

    def restore(
        self,
        started: ActorsStarted,
        requests: Iterable[InputRequested],
        records: Mapping[str, ToolCallRecord],
    ) -> None:
        """Reopen the unresolved `requests` as unplayed, so that no earlier playout counts.

        After a resume each is sent again, which makes the Speculator repeat its prompt.
        """
        for request in requests:
            tool_call = records[request.tool_call_id].call
            tool = started.config.tools.get(tool_call.name)
            if tool is None or (tool.sensitive and not started.is_after_crash):  # its arguments are lost
                self._send(InputResolved(request.request_id, "cancelled"))
                continue
            execution = ToolExecution(
                tool_call=tool_call,
                tool=tool,
                deduplication_key=request.deduplication_key,
                state="awaiting_input",
                visibility="committed",
            )
            self._open_request(request, execution)
            if not started.is_after_crash:
                self._announce_request(request)

    def is_awaiting_answer(self, execution: ToolExecution) -> bool:
        """Return whether a prompt for the same arguments is due, playing or still unanswered."""
        key = execution.deduplication_key
        return key in self._due_keys or (key in self._current and self._state in ("playing", "played"))

    def pop_confirmed_prompt(
        self, execution: ToolExecution, transcript: str, language: Language
    ) -> str | None:
        """Return the prompt for `execution` if `transcript` agrees to it. Each prompt is returned once."""
        if self._state != "answering" or not is_confirmation(transcript, language):
            return None
        request = self._current.pop(execution.deduplication_key, None)
        return request.prompt if request else None

    def invalidate(self) -> None:
        """Prevent any later turn from agreeing to the current prompts."""
        self._state = "invalid"
        self._resolve_requests(self._current.values(), "cancelled")

    def close(self) -> None:
        """Leave the open requests unresolved in the journal, for a session that resumes from it."""
        self._is_closed = True

    def handle_reply_committed(self, utterance_id: str, verbatim_tool_call_ids: Collection[str]) -> None:
        """Make the prompts that the reply speaks the current ones."""
        requests = [
            self._unplayed.pop(tool_call_id)
            for tool_call_id in verbatim_tool_call_ids
            if tool_call_id in self._unplayed
        ]
        if not requests:
            return
        self.invalidate()
        self._current = {request.deduplication_key: request for request in requests}
        replaced = [request for request in requests if request not in self._current.values()]
        self._resolve_requests(replaced, "cancelled")
        self._utterance_id = utterance_id
        self._state = "playing"
        # A slow STT may still deliver the transcript of speech from before the prompt.
        self._may_transcript_predate_prompt = not self._is_voice_active
        self._due_keys -= self._current.keys()

    def handle_voice_activity(self, *, is_active: bool) -> None:
        """Record whether the VAD currently detects speech."""
        self._is_voice_active = is_active

    def handle_typed_text(self) -> None:
        """Record that the next turn is typed, so that it cannot be a late transcript."""
        self._may_transcript_predate_prompt = False

    def handle_gates(self, gates: Gates) -> None:
        """If the prompt keeps playing after user speech, that speech is no answer, however late its text."""
        if gates.allows_speech != self._is_speech_gate_open:
            self._is_speech_gate_open = gates.allows_speech
            self._may_transcript_predate_prompt = gates.allows_speech and self._state == "playing"

    def handle_speech_started(self, started: SpeechStarted) -> None:
        """Invalidate a played prompt that any speech but a filler follows."""
        if started.kind != "filler":
            self._apply_event("other_speech_started")

    def handle_speech_ended(self, ended: SpeechEnded) -> None:
        """The user may interrupt the closing question, since it contains no argument."""
        if ended.utterance != self._utterance_id:
            return
        played_words = normalize_words(ended.heard)
        is_complete = ended.ending == "finished" or all(
            contains_phrase(played_words, normalize_words(get_spoken_text(request.prompt)))
            for request in self._current.values()
        )
        self._apply_event("playout_completed" if is_complete else "playout_truncated")

    def handle_interruption(self, *, is_new_turn: bool) -> None:
        """Cancel the unplayed prompts. If a turn has begun, decide whether it answers the current ones."""
        self._due_keys.clear()
        self._resolve_requests(self._unplayed.values(), "cancelled")
        if is_new_turn and self._may_transcript_predate_prompt:
            self.invalidate()
        elif is_new_turn:
            self._apply_event("turn_started")

    def _open_request(self, request: InputRequested, execution: ToolExecution) -> None:
        self._unplayed[request.tool_call_id] = request
        self._input_requests.add_confirmation(request, execution)

    def _announce_request(self, request: InputRequested) -> None:
        self._due_keys.add(request.deduplication_key)
        self._send(request)

    def _apply_event(self, event: _PromptEvent) -> None:
        self._state = _TRANSITIONS.get((self._state, event), self._state)
        if self._state == "answering":
            self._resolve_requests(self._current.values(), "answered")
        elif self._state == "invalid":
            self.invalidate()

    def _resolve_requests(self, requests: Iterable[InputRequested], resolution: InputResolution) -> None:
        if not self._is_closed:
            for request in requests:
                self._input_requests.resolve(request.request_id, resolution)
