"""The open requests for user input: confirmations, DTMF prompts and sub-agent tasks."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import get_args

from cueline.actors.tools.ledger import ToolExecution
from cueline.actors.tools.scheduler import ToolScheduler
from cueline.messages.base import Message
from cueline.messages.journal import JournalEntry, SessionOpened
from cueline.messages.session import AgentState
from cueline.messages.speech import SayFiller
from cueline.messages.tool_input import (
    InputProgressed,
    InputRequested,
    InputResolution,
    InputResolved,
    InputStage,
)

_STAGE_ORDER: tuple[InputStage, ...] = get_args(InputStage)


@dataclass(slots=True)
class _OpenRequest:
    request: InputRequested
    stage: InputStage = "queued"
    unconfirmed_execution: ToolExecution | None = None


class InputRequests:
    """Keeps a tool execution in `awaiting_input` while it has an open request.

    One DTMF request is served at a time, and one sub-agent task for each nesting level. The others queue.
    """

    def __init__(self, send: Callable[[Message], None], scheduler: ToolScheduler) -> None:
        self._send = send
        self._scheduler = scheduler
        self._open: dict[str, _OpenRequest] = {}
        """By request id. A request moves to the end when it starts."""
        self._is_conversation_active = False
        self._silence_start_ms = 0

    def __bool__(self) -> bool:
        return bool(self._open)

    @property
    def has_dtmf_request(self) -> bool:
        """True if a tool is waiting for DTMF input."""
        return any(open_request.request.kind == "dtmf" for open_request in self._open.values())

    def get_sub_agent_ids(self) -> list[int]:
        """Return the agents of the sub-agent tasks that have started, the latest last."""
        return [
            open_request.request.agent_id
            for open_request in self._open.values()
            if open_request.request.kind == "sub_agent" and open_request.stage != "queued"
        ]

    def restore(self, entries: Iterable[JournalEntry], now_ms: int) -> list[InputRequested]:
        """Reopen the requests of this session's running tools, and return the unresolved confirmations.

        The other requests of an earlier session ended with its tool tasks.
        """
        confirmations: dict[str, InputRequested] = {}
        for entry in entries:
            match entry:
                case SessionOpened():
                    self._open.clear()
                case InputRequested(kind="confirmation"):
                    confirmations[entry.request_id] = entry
                case InputRequested():
                    self._open[entry.request_id] = _OpenRequest(entry)
                case InputProgressed():
                    self._set_stage(entry)
                case InputResolved():
                    self._open.pop(entry.request_id, None)
                    confirmations.pop(entry.request_id, None)
        self._silence_start_ms = now_ms
        return list(confirmations.values())

    def add_confirmation(self, request: InputRequested, execution: ToolExecution) -> None:
        """Open the confirmation `request` of `execution`, which is in `awaiting_input`."""
        self._open[request.request_id] = _OpenRequest(request, "started", execution)

    def handle_message(self, message: InputRequested | InputProgressed | InputResolved, now_ms: int) -> None:
        """Apply a message from a tool's task. The ToolExecutor's own messages change nothing here."""
        match message:
            case InputRequested():
                if message.kind != "confirmation":
                    self._open[message.request_id] = _OpenRequest(message)
            case InputProgressed():
                self._set_stage(message)
                if message.stage == "listening":
                    self._silence_start_ms = now_ms
            case InputResolved():
                self._open.pop(message.request_id, None)
        self.reconcile(now_ms)

    def acknowledge_wait(self, request: InputRequested, filler: str) -> None:
        """Say `filler` if the DTMF `request` is queued behind one whose prompt has ended.

        The agent is idle until its own prompt starts, so the turn that caused it would get no response.
        """
        if request.kind == "dtmf" and any(
            open_request.stage in ("listening", "receiving") for open_request in self._open.values()
        ):
            self._send(SayFiller(f"filler-{request.request_id}", filler))

    def handle_state_changed(self, state: AgentState, now_ms: int) -> None:
        """Pause the DTMF timeout while the user or the agent has the speaking turn."""
        if self._is_conversation_active:
            self._silence_start_ms = now_ms
        self._is_conversation_active = state not in ("idle", "working")

    def resolve(self, request_id: str, resolution: InputResolution) -> None:
        """Close the request and send its response, unless it is already closed."""
        open_request = self._open.pop(request_id, None)
        if open_request is None:
            return
        if open_request.unconfirmed_execution:
            open_request.unconfirmed_execution.transition_to("unconfirmed")
        self._send(InputResolved(request_id, resolution))

    def cancel_sub_agents(self) -> None:
        """Resolve every sub-agent task, started or queued, as `handed_off`."""
        for request_id, open_request in list(self._open.items()):
            if open_request.request.kind == "sub_agent":
                self.resolve(request_id, "handed_off")

    def get_deadline(self) -> int | None:
        """Return when the DTMF request times out, or None if no such timeout is running."""
        request = self._find_listening_request()
        if request is None or self._is_conversation_active:
            return None
        return self._silence_start_ms + request.timeout_ms

    def advance(self, now_ms: int) -> int | None:
        """Time out the DTMF request if that is due, and return the remaining deadline."""
        request = self._find_listening_request()
        deadline_ms = self.get_deadline()
        if request and deadline_ms is not None and now_ms >= deadline_ms:
            self.resolve(request.request_id, "timed_out")
        return self.get_deadline()

    def reconcile(self, now_ms: int) -> None:
        """Start the requests whose turn has come, and update the state of each running execution."""
        self._start_queued_requests()
        for execution in list(self._scheduler.active.values()):
            open_requests = [
                open_request
                for open_request in self._open.values()
                if open_request.request.tool_call_id == execution.tool_call.id
            ]
            if not open_requests:
                self._scheduler.set_awaiting_input(execution, now_ms, is_awaiting=False)
            # Until its DTMF prompt is queued, a tool counts as running. Otherwise the agent would be idle.
            elif any(
                open_request.request.kind != "dtmf" or open_request.stage != "started"
                for open_request in open_requests
            ):
                self._scheduler.set_awaiting_input(execution, now_ms, is_awaiting=True)

    def _find_listening_request(self) -> InputRequested | None:
        for open_request in self._open.values():
            if open_request.stage == "listening":
                return open_request.request
        return None

    def _start_queued_requests(self) -> None:
        busy_queues = {
            _get_queue_key(open_request)
            for open_request in self._open.values()
            if open_request.stage != "queued"
        }
        for open_request in list(self._open.values()):
            if _get_queue_key(open_request) not in busy_queues:
                busy_queues.add(_get_queue_key(open_request))
                progress = InputProgressed(open_request.request.request_id, "started")
                self._set_stage(progress)
                self._send(progress)

    def _set_stage(self, progress: InputProgressed) -> None:
        open_request = self._open.get(progress.request_id)
        if open_request is None or _STAGE_ORDER.index(progress.stage) <= _STAGE_ORDER.index(
            open_request.stage
        ):
            return
        open_request.stage = progress.stage
        if progress.stage == "started":
            self._open[progress.request_id] = self._open.pop(progress.request_id)


def _get_queue_key(open_request: _OpenRequest) -> tuple[str, int]:
    return open_request.request.kind, open_request.request.depth
