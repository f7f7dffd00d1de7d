"""Decides when to hang up or transfer: after the goodbye has played, with no reply or tool result pending."""

from collections.abc import Callable

from msgspec.structs import replace

from cueline.actors.tools import result_text
from cueline.actors.tools.idle_timer import IdleTimer
from cueline.actors.tools.input_requests import InputRequests
from cueline.actors.tools.ledger import InvalidTransitionError
from cueline.actors.tools.transfer import TRANSFER_TIMEOUT_MS, TransferLedger
from cueline.actors.tools.turn_context import TurnContext
from cueline.messages.base import Message
from cueline.messages.end_call import EndCallAttemptEnded, EndCallRequested, EndCallState, EndCallStateChanged
from cueline.messages.journal import ActorsStarted, JournalEntry, SessionOpened
from cueline.messages.replies import ReplyRequested
from cueline.messages.session import (
    AgentState,
    EndCallPendingChanged,
    ErrorOccurred,
    Gates,
    Interrupted,
    InterruptRequested,
)
from cueline.messages.speech import Say, SpeechEnded
from cueline.messages.tools import IntentStored

_HANG_UP_TIMEOUT_MS = 5000
_ANSWER_TIMEOUT_MS = 20_000
_INTENT_TIMEOUT_MS = 1000
"""How long the application's transfer waits for the journal. It is the fallback for a broken agent."""
_MAX_REPEAT_REQUESTS = 3
"""Between two interruptions, so that an application that retries a transfer cannot repeat the phrase."""
_SETTLE_MS = 1
"""The delay after the last message, in which other actors and queued events can end the idle state."""

# pending:         waits until the agent is idle
# goodbye_queued:  waits until the goodbye has played and the agent is idle again
# storing_intent:  a transfer waits for the journal
# executing:       the transport's `hang_up` or `transfer` is running
# A request that arrives while another is active may be `merged` into that one, or `rejected`.
# A state with no row is final.
_TRANSITIONS: dict[EndCallState, set[EndCallState]] = {
    "pending": {"goodbye_queued", "storing_intent", "executing", "cancelled"},
    "goodbye_queued": {"storing_intent", "executing", "cancelled"},
    "storing_intent": {"executing", "failed", "cancelled"},
    "executing": {"completed", "failed", "unknown"},
}


class EndCallController:
    """Moves at most one active `EndCallRequested` through its states, each of which is a journal entry."""

    def __init__(
        self,
        send: Callable[[Message], None],
        transfers: TransferLedger,
        idle_timer: IdleTimer,
        input_requests: InputRequests,
    ) -> None:
        self._send = send
        self._transfers = transfers
        self._idle_timer = idle_timer
        self._input_requests = input_requests
        self.turn_context = TurnContext()
        self.gates = Gates()
        self.last_message_ms = 0
        """When the ToolExecutor last received a message."""
        self._active: EndCallStateChanged | None = None
        self._is_agent_idle = True
        self._repeat_request_count = 0
        self._is_closed = False

    @property
    def is_executing(self) -> bool:
        """True while the transport is hanging up or transferring."""
        return self._active is not None and self._active.state == "executing"

    def submit_request(self, request: EndCallRequested) -> bool:
        """Return whether `request` became the active one.

        It replaces a request that can still be cancelled, if it is uninterruptible or has another target.
        """
        active = self._active
        if active and active.request.request_id == request.request_id:  # a tool result that a crash repeats
            return True
        if self._is_closed:
            self._send(EndCallStateChanged(request, "rejected"))
            return False
        if active:
            can_replace = _is_cancellable(active)
            has_same_target = active.request.transfer_target == request.transfer_target
            if has_same_target and (request.interruptible or not can_replace):
                self._send(EndCallStateChanged(request, "merged", merged_into=active.request.request_id))
                return False
            if not can_replace:
                self._send(EndCallStateChanged(request, "rejected"))
                return False
            self._cancel_request()
        self._active = EndCallStateChanged(request, "pending")
        self._send(self._active)
        self._send(EndCallPendingChanged(is_pending=True))
        if not request.interruptible:
            self._send(InterruptRequested())
            self._queue_goodbye(request)
        return True

    def handle_state_changed(self, state: AgentState, now_ms: int) -> None:
        """Track whether the agent is idle. Activity cancels an idle hang-up until its goodbye is queued."""
        self._is_agent_idle = state == "idle"
        self._idle_timer.handle_state_changed(state, now_ms)
        active = self._active
        if active and active.request.reason == "idle" and active.state == "pending" and state != "idle":
            self._cancel_request()

    def handle_interruption(self, interrupted: Interrupted, now_ms: int) -> None:
        """Cancel an interruptible request, and restart the idle timer."""
        if self.turn_context.record_interruption(interrupted):
            self._idle_timer.handle_user_input(now_ms)
            self._repeat_request_count = 0
            self._cancel_if_interruptible()

    def handle_speech_ended(self, ended: SpeechEnded, now_ms: int) -> None:
        """Continue an uninterruptible request as soon as its goodbye has played or failed."""
        if not self.turn_context.is_cut_by_crash(ended):
            self._continue_after_goodbye(ended, now_ms)

    def handle_intent_stored(self, stored: IntentStored) -> None:
        """Continue a transfer, or fail it if it requires the intent that could not be stored."""
        is_awaited = self._transfers.handle_intent_stored(stored.tool_call_id)
        active = self._active
        if not is_awaited or stored.succeeded or active is None or active.request.is_from_application:
            return
        report = result_text.describe_refused_transfer(result_text.NOT_STORED)
        self._transfers.record_result("failed", report)
        self._report_failure("failed", report)

    def handle_attempt_ended(self, ended: EndCallAttemptEnded) -> None:
        """Complete the request, or have the model report the failed transfer. A failed hang-up completes."""
        active = self._active
        if active is None or active.state != "executing" or active.request.request_id != ended.request_id:
            return
        if ended.status != "succeeded":
            self._send(ErrorOccurred("transport", ended.error_message))
        if ended.status == "succeeded" or active.request.transfer_target is None:
            self._transfers.record_result("done", result_text.TRANSFERRED)
            self._transition_to("completed")
        elif ended.status == "refused":  # only a `ToolError` shows that the transfer had no effect
            report = result_text.describe_refused_transfer(ended.error_message)
            self._transfers.record_result("failed", report)
            self._report_failure("failed", report)
        else:
            report = result_text.describe_unknown_transfer(timed_out=ended.status == "timed_out")
            self._transfers.record_result("unknown", report)
            self._report_failure("unknown", report)

    def advance(self, now_ms: int) -> int | None:
        """Take the next step if it is due, and return the time of the step after that, if it has one."""
        deadline_ms = self.get_deadline()
        if deadline_ms is None or now_ms < deadline_ms:
            return deadline_ms
        active = self._active
        if active is None:
            if request := self._idle_timer.handle_timeout(now_ms):
                self.submit_request(request)
        elif active.state == "executing":
            timeout = EndCallAttemptEnded(active.request.request_id, "timed_out", repr(TimeoutError()))
            self.handle_attempt_ended(timeout)
        elif self._is_blocked_by_lost_input(active.request):
            self._cancel_request()
            self._request_repeat(active.request)
        elif active.state == "pending" and active.request.goodbye:
            self._queue_goodbye(active.request)
        else:
            self._start_attempt(active, now_ms)
        self.last_message_ms = now_ms
        return self.get_deadline()

    def close(self) -> None:
        """Cancel the active request, unless the transport has been called, and reject all later ones."""
        self._is_closed = True
        if self._active and self._active.state not in ("executing", "completed"):
            self._cancel_request()

    def abandon_attempt(self) -> None:
        """Stop waiting for the transport, because the session's close deadline has passed."""
        if self.is_executing:
            self._transfers.record_result("unknown", result_text.describe_unknown("the call ended first"))
            self._transition_to("unknown")

    def get_deadline(self) -> int | None:
        """Return when the next step is due, or None if it waits for a message."""
        active = self._active
        if active and active.state in ("executing", "completed"):
            return active.deadline_ms
        earliest_ms = self.last_message_ms + _SETTLE_MS
        if active and active.state == "storing_intent":
            if self._transfers.is_storing_intent:
                if active.deadline_ms is None:
                    return None
                earliest_ms = max(earliest_ms, active.deadline_ms)
            if not active.request.interruptible:
                return earliest_ms
        if self._is_closed or not (self._is_agent_idle and self.gates.allows_speech):
            return None
        if active is None:
            # A DTMF request has a timeout of its own.
            idle_deadline_ms = self._idle_timer.get_deadline()
            if idle_deadline_ms is None or self._input_requests.has_dtmf_request:
                return None
            return max(earliest_ms, idle_deadline_ms)
        is_goodbye_next = active.state == "pending" and bool(active.request.goodbye)
        if self.gates.input_status == "due" and active.request.interruptible and not is_goodbye_next:
            return None  # the transcript may be "wait"
        if (
            active.state == "pending"
            and active.request.reason != "idle"
            and self.turn_context.has_open_question
        ):
            return max(earliest_ms, self._idle_timer.silence_start_ms + _ANSWER_TIMEOUT_MS)
        return earliest_ms

    # Steps

    def _is_blocked_by_lost_input(self, request: EndCallRequested) -> bool:
        """A transfer is a write, so the timeout of a transcript that could cancel it must not start it."""
        is_transfer = request.transfer_target is not None
        return is_transfer and request.interruptible and self.gates.input_status == "lost"

    def _request_repeat(self, request: EndCallRequested) -> None:
        if self._repeat_request_count < _MAX_REPEAT_REQUESTS:
            self._repeat_request_count += 1
            phrase = self._idle_timer.settings.language.please_repeat
            self._send(Say(f"repeat-transfer-{request.request_id}", phrase))

    def _continue_after_goodbye(self, ended: SpeechEnded, now_ms: int) -> None:
        active = self._active
        if active is None or active.request.interruptible or active.state != "goodbye_queued":
            return
        # After a crash, the rest of the goodbye plays under an id with a suffix.
        if ended.utterance.startswith(_get_goodbye_id(active.request)):
            self._start_attempt(active, now_ms)

    def _queue_goodbye(self, request: EndCallRequested) -> None:
        self._send(
            Say(
                _get_goodbye_id(request),
                request.goodbye,
                interruptible=request.interruptible,
                ignores_user_speech=not request.interruptible,
            )
        )
        self._transition_to("goodbye_queued")

    def _start_attempt(self, active: EndCallStateChanged, now_ms: int) -> None:
        target = active.request.transfer_target
        if target is None:
            self._transition_to("executing", now_ms + _HANG_UP_TIMEOUT_MS)
            return
        self._transfers.declare_intent(target)
        if active.state != "storing_intent" and self._transfers.is_storing_intent:
            deadline_ms = now_ms + _INTENT_TIMEOUT_MS if active.request.is_from_application else None
            self._transition_to("storing_intent", deadline_ms)
        else:
            self._transfers.record_start()
            self._transition_to("executing", now_ms + TRANSFER_TIMEOUT_MS)

    def _report_failure(self, state: EndCallState, report: str) -> None:
        if not self._is_closed:
            self._send(ReplyRequested(report))
        self._transition_to(state)

    def _cancel_if_interruptible(self) -> None:
        if self._active and _is_cancellable(self._active):
            self._cancel_request()

    def _cancel_request(self) -> None:
        self._transfers.record_cancellation()
        self._transition_to("cancelled")

    def _transition_to(self, state: EndCallState, deadline_ms: int | None = None) -> None:
        active = self._active
        assert active
        if state not in _TRANSITIONS.get(active.state, ()):
            request_id = active.request.request_id
            raise InvalidTransitionError(f"request {request_id} cannot go from {active.state} to {state}")
        changed = EndCallStateChanged(active.request, state, deadline_ms)
        self._active = changed if _is_active(changed) else None
        self._send(changed)
        if self._active is None and not self._is_closed:
            self._send(EndCallPendingChanged(is_pending=False))

    # Recovery

    def restore(self, started: ActorsStarted, now_ms: int) -> None:
        """Continue the active request of the journal, and handle the entries that a crash left unhandled."""
        self._is_agent_idle = not started.is_after_crash  # the Speculator sends its state again
        self._idle_timer.restore(started, now_ms)
        unhandled_entries = self._load_entries(started.session_entries)
        self.turn_context.record_message(started)
        if self._active:
            self._continue_request(self._active, started)
        for entry in unhandled_entries:
            match entry:
                case Interrupted():
                    self._cancel_if_interruptible()
                case SpeechEnded():
                    self._continue_after_goodbye(entry, now_ms)
                case EndCallAttemptEnded():
                    self.handle_attempt_ended(entry)
                case EndCallRequested():
                    self.submit_request(entry)
        if inherited := _find_inherited_request(started.entries):
            self._resume_request(inherited)

    def _load_entries(self, entries: tuple[JournalEntry, ...]) -> list[JournalEntry]:
        """Set the active request, and return the entries that its state does not reflect."""
        unhandled: list[JournalEntry] = []
        for entry in entries:
            match entry:
                case EndCallStateChanged(request, "merged" | "rejected"):
                    unhandled = [other for other in unhandled if other != request]
                case EndCallStateChanged(request):
                    self._active = entry if _is_active(entry) else None
                    requests = (other for other in unhandled if isinstance(other, EndCallRequested))
                    unhandled = [other for other in requests if other != request]
                case Interrupted():
                    if self.turn_context.record_interruption(entry):
                        unhandled.append(entry)
                case SpeechEnded():
                    if not self.turn_context.is_cut_by_crash(entry):
                        unhandled.append(entry)
                case EndCallRequested() | EndCallAttemptEnded():
                    unhandled.append(entry)
                case _:
                    self.turn_context.record_message(entry)
        return unhandled

    def _continue_request(self, active: EndCallStateChanged, started: ActorsStarted) -> None:
        """Send what the crash may have kept from being sent or delivered."""
        request = active.request
        self._send(EndCallPendingChanged(is_pending=True))
        if not request.interruptible and active.state in ("pending", "goodbye_queued"):
            entries = started.session_entries
            later_entries = entries[entries.index(EndCallStateChanged(request, "pending")) :]
            if not any(isinstance(entry, Interrupted) for entry in later_entries):
                self._send(InterruptRequested())
        if active.state == "storing_intent":
            self._transfers.repeat_intent()
        elif active.state == "pending" and _get_goodbye_id(request) in started.recent_say_ids:
            self._transition_to("goodbye_queued")
        elif active.state == "pending" and not request.interruptible:
            self._queue_goodbye(request)

    def _resume_request(self, inherited: EndCallStateChanged) -> None:
        """A transfer that may have started is never repeated. An idle timeout ends with the reconnection."""
        request = inherited.request
        # The application's transfer does not require the journal, so its later states may be missing.
        may_have_started = request.is_from_application or inherited.state in ("storing_intent", "executing")
        if request.transfer_target is not None and may_have_started:
            self._send(ReplyRequested(result_text.describe_unknown_transfer(timed_out=False)))
            self._send(EndCallStateChanged(replace(request, request_id="resumed"), "unknown"))
        elif request.reason != "idle":
            self.submit_request(replace(request, request_id="resumed"))


def _find_inherited_request(entries: tuple[JournalEntry, ...]) -> EndCallStateChanged | None:
    """Return the last state of a request that an earlier session left unfinished and none has continued."""
    latest: EndCallStateChanged | None = None
    is_inherited = False
    for entry in entries:
        match entry:
            case EndCallStateChanged(_, state) if state not in ("merged", "rejected"):
                latest = entry if state in _TRANSITIONS else None
                is_inherited = False
            case Interrupted() if latest and _is_cancellable(latest):
                latest = None
            case SessionOpened():
                is_inherited = True
    return latest if is_inherited else None


def _is_active(changed: EndCallStateChanged) -> bool:
    """A completed request stays active, so that later ones share its result."""
    return changed.state in _TRANSITIONS or changed.state == "completed"


def _is_cancellable(changed: EndCallStateChanged) -> bool:
    return changed.request.interruptible and "cancelled" in _TRANSITIONS.get(changed.state, ())


def _get_goodbye_id(request: EndCallRequested) -> str:
    return f"goodbye-{request.request_id}-text"
