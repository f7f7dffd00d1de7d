"""Calls the transport's `hang_up` or `transfer` for the ToolExecutor, and resolves the request handles."""

import asyncio
from collections.abc import Callable

from loguru import logger

from cueline.actors.protocols import SupportsHangUp, SupportsTransfer, Transport
from cueline.messages.end_call import EndCallAttemptEnded, EndCallRequested, EndCallStateChanged
from cueline.messages.session import CloseReason
from cueline.redaction import SecretStore
from cueline.runtime.dispatcher import Dispatcher
from cueline.runtime.log import log_failure
from cueline.runtime.tasks import TaskSet, is_failure
from cueline.tools.definition import ToolError
from cueline.tools.handles import Handle


class EndCallRunner:
    """Follows `EndCallStateChanged`. Its task survives a crash of the actors."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        tasks: TaskSet,
        transport: Transport,
        secrets: SecretStore,
        close_session: Callable[[CloseReason], None],
    ) -> None:
        self._send = dispatcher.send
        self._tasks = tasks
        self._transport = transport
        self._secrets = secrets
        self._close_session = close_session
        self._handles: dict[str, list[Handle[bool]]] = {}  # by request id
        self._attempt_task: asyncio.Task[None] | None = None
        self._completed_request: EndCallRequested | None = None
        self._is_finished = False
        dispatcher.add_listener(EndCallStateChanged, self._handle_state_changed)

    def register_handle(self, request_id: str, handle: Handle[bool]) -> None:
        """Have `handle` resolve to whether the request `request_id` ended the session."""
        if self._is_finished:
            handle._resolve(False)
        else:
            self._handles[request_id] = [handle]

    def finish(self) -> CloseReason | None:
        """Resolve the remaining handles, and return the reason of the request that completed, if any."""
        self._is_finished = True
        completed = self._completed_request
        if completed:
            self._resolve_handles(completed.request_id, has_ended=True)
        for request_id in list(self._handles):
            self._resolve_handles(request_id, has_ended=False)
        return completed.reason if completed else None

    def _handle_state_changed(self, changed: EndCallStateChanged) -> None:
        request = changed.request
        if changed.state in ("completed", "unknown") and self._attempt_task:
            logger.error("The transport did not end the call in time")
            self._attempt_task.cancel()
            self._attempt_task = None
        match changed.state:
            case "executing":
                self._attempt_task = self._tasks.spawn(self._run_attempt(request))
            case "merged":
                assert changed.merged_into
                handles = self._handles.pop(request.request_id, [])
                self._handles.setdefault(changed.merged_into, []).extend(handles)
            case "completed":
                self._completed_request = request
                self._close_session(request.reason)
            case "failed" | "unknown" | "cancelled" | "rejected":
                self._resolve_handles(request.request_id, has_ended=False)

    def _resolve_handles(self, request_id: str, *, has_ended: bool) -> None:
        for handle in self._handles.pop(request_id, ()):
            handle._resolve(has_ended)

    async def _run_attempt(self, request: EndCallRequested) -> None:
        request_id = request.request_id
        has_secret_target = self._is_secret(request.transfer_target)
        try:
            await self._call_transport(request.transfer_target)
        except ToolError as error:
            error_message = self._format_error(error, is_secret=has_secret_target)
            ended = EndCallAttemptEnded(request_id, "refused", error_message)
        except BaseException as error:
            if not is_failure(error):
                raise
            log_failure("The transport failed to end the call", error, redact_message=has_secret_target)
            is_timeout = isinstance(error, TimeoutError)
            error_message = self._format_error(error, is_secret=has_secret_target)
            ended = EndCallAttemptEnded(request_id, "timed_out" if is_timeout else "error", error_message)
        else:
            ended = EndCallAttemptEnded(request_id, "succeeded")
        if self._attempt_task is asyncio.current_task():
            self._attempt_task = None
        self._send(ended)

    def _is_secret(self, transfer_target: str | None) -> bool:
        """Return whether `transfer_target` is the token of a secret that this session holds."""
        if transfer_target is None:
            return False
        return self._secrets.detokenize_text(transfer_target, default=transfer_target) != transfer_target

    def _format_error(self, error: BaseException, *, is_secret: bool) -> str:
        """A transport may quote the destination in any format, so the whole text becomes a token."""
        error_message = str(error) or repr(error)
        return self._secrets.tokenize_secret(error_message) if is_secret else error_message

    async def _call_transport(self, transfer_target: str | None) -> None:
        if transfer_target is None:
            if isinstance(self._transport, SupportsHangUp):
                await self._transport.hang_up()
            return
        if not isinstance(self._transport, SupportsTransfer):
            raise ToolError("This kind of line cannot be transferred.")
        target = self._secrets.detokenize_text(transfer_target, default="")
        if not target:  # a sensitive tool returned it in an earlier session
            raise ToolError("The destination is no longer known.")
        await self._transport.transfer(target)
