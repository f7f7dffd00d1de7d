"""The part of `ToolContext` that depends on neither `Session` nor `Agent`, both of which depend on tools."""

import contextvars
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from cueline.messages.audio import Speech
from cueline.messages.turns import MAX_DTMF_DIGITS
from cueline.tools.definition import NoAnswerError, ToolError
from cueline.tools.handles import SpeechHandle

_MAX_DTMF_ATTEMPTS = 2


def check_text(method_name: str, text: object) -> None:
    """Raise `TypeError` unless `text` is a string. Messages do not validate their field types."""
    if not isinstance(text, str):
        raise TypeError(f"{method_name}() takes a str, not {text!r}")


class _ToolTask(Protocol):
    def report_progress(self, text: str) -> None: ...

    async def run_sub_agent(self, agent: Any, result_type: Any) -> Any: ...

    async def collect_dtmf(
        self,
        say_prompt: Callable[[], Awaitable[object]],
        *,
        max_digits: int,
        timeout_ms: int,
        is_private: bool,
    ) -> str: ...


class ToolContextBase:
    """Applications use its subclass `cueline.ToolContext`, which adds `run` and the type of `session`."""

    def __init__(self, session: Any, idempotency_key: str, task: _ToolTask) -> None:
        self.session = session
        self.idempotency_key = idempotency_key
        """Identifies this attempt to your backend. It is the same after a restart with the same call id."""
        self._task = task
        # A thread that the tool starts does not inherit the context variable that identifies the tool.
        self._tool_context_vars = contextvars.copy_context()

    @property
    def userdata(self) -> Any:
        """The object that was passed to `Session(userdata=...)`."""
        return self.session.userdata

    def say(self, text: str, *, audio: Speech | None = None, interruptible: bool = True) -> SpeechHandle:
        """Speak `text` next, ahead of this tool's reply. The arguments are those of `Session.say`."""
        handle: SpeechHandle = self._tool_context_vars.copy().run(
            self.session.say, text, audio=audio, interruptible=interruptible
        )
        return handle

    def reply(self, instructions: str) -> None:
        """Add `instructions` to the request for the one reply that reports this tool's result."""
        self._tool_context_vars.copy().run(self.session.reply, instructions)

    def progress(self, text: str) -> None:
        """Show `text` to the model as this tool's progress, in case the caller asks."""
        check_text("progress", text)
        self._task.report_progress(text)

    async def keypad(
        self,
        prompt: str,
        *,
        digits: int | None = None,
        wait: float = 15,
        private: bool = True,
        or_fail: str = "",
    ) -> str:
        """Speak `prompt`, and return the caller's next DTMF entry, which becomes no turn.

        Args:
            prompt: The text to speak. The caller may begin to press keys while it plays.
            digits: The entry's length. A shorter or longer entry is asked for once more.
            wait: The timeout for the first key, in seconds after the last speech of either side.
            private: Whether to keep the keys out of events, the history, the journal and traces.
            or_fail: If given, `ToolError` is raised with this text in place of `NoAnswerError`.

        Raises:
            NoAnswerError: The timeout expired, the second entry had the wrong length too, or the call ended.
            ValueError: `digits` is out of range.
        """
        if digits is not None and not 0 < digits <= MAX_DTMF_DIGITS:
            raise ValueError(f"digits must be from 1 to {MAX_DTMF_DIGITS}, not {digits}")
        with self._convert_no_answer(or_fail):
            for _ in range(_MAX_DTMF_ATTEMPTS):
                keys = await self._task.collect_dtmf(
                    lambda: self.say(prompt),
                    max_digits=digits or MAX_DTMF_DIGITS,
                    timeout_ms=round(wait * 1000),
                    is_private=private,
                )
                if digits is None or len(keys) == digits:
                    return keys
            quantity = "few" if len(keys) < (digits or 0) else "many"
            raise NoAnswerError(f"the caller keyed in too {quantity} digits")

    @staticmethod
    @contextmanager
    def _convert_no_answer(error_message: str) -> Iterator[None]:
        """Raise `ToolError(error_message)` in place of `NoAnswerError`, unless the message is empty."""
        try:
            yield
        except NoAnswerError:
            if error_message:
                raise ToolError(error_message) from None
            raise
