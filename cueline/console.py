"""Console output for the commands and the demo: logging, error reporting and the conversation."""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, TextIO, assert_never

from loguru import logger

from cueline import events
from cueline.messages.tools import ToolCallRecord
from cueline.providers.load_progress import force_progress_output

if TYPE_CHECKING:
    from loguru import Record

_INTERRUPTED_EXIT_CODE = 130
_ERROR_EXIT_CODE = 2


def start_logging(
    *, verbose: bool, level: str = "WARNING", log_filter: Callable[[Record], bool] | None = None
) -> None:
    """Log to stderr from `level`, or from DEBUG if `verbose`. `log_filter` selects the records to keep."""
    logger.remove()
    logger.enable("cueline")
    force_progress_output()
    logger.add(
        sys.stderr,
        level="DEBUG" if verbose else level,
        filter=log_filter,
        format="{level}: {message}",
        backtrace=False,
        diagnose=False,
    )


def run_with_error_reporting(command: Callable[[], int], *, verbose: bool = False) -> int:
    """Run `command` and return its exit code. An exception is printed as one line, or raised if `verbose`."""
    try:
        return command()
    except KeyboardInterrupt:
        return _INTERRUPTED_EXIT_CODE
    except Exception as error:
        if verbose:
            raise
        print(f"cueline: {_collapse_whitespace(str(error)) or repr(error)}", file=sys.stderr)
        return _ERROR_EXIT_CODE


class ConsoleReporter:
    """Prints the events of a session to the stream `stream` as a conversation."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._delay_ms: int | None = None
        self._tool_states: dict[str, str] = {}  # by tool call id

    def print_event(self, timestamp_ms: int, event: events.Event) -> None:
        """Print `event` with its session time, unless it is of a type that is not shown."""
        if line := self._format_event(event):
            print(f"{timestamp_ms / 1000:6.1f} s  {line}", file=self._stream, flush=True)

    def _format_event(self, event: events.Event) -> str | None:
        match event:
            case events.TurnCommitted(_, text):
                return f"caller  {text}"
            case events.TurnAmended(_, text, needs_new_reply):
                return f"caller  {text}  (corrected)" if needs_new_reply else None
            case events.Acknowledged(text):
                return f"caller  {text}  (no turn)"
            case events.InputDiscarded(text, reason):
                return f"caller  {text}  ({reason})" if text else None
            case events.KeyPressed(key):
                return f"caller  pressed {key}"
            case events.SpeechStarted(delay_ms=delay_ms):
                self._delay_ms = delay_ms
            case events.SpeechEnded() if event.heard:
                suffix = "... (cut off)" if event.ending == "cut" else ""
                delay = "" if self._delay_ms is None else f"  [began {self._delay_ms} ms after the caller]"
                return f"agent   {event.heard}{suffix}{delay}"
            case events.CallChanged(record):
                return self._format_tool_state(record)
            case events.ErrorOccurred(source, message):
                return f"error   {source}: {message}"
            case events.LoopBlocked(component_name, duration_ms):
                return f"warning {component_name} blocked the event loop for {duration_ms} ms"
            case events.AgentChanged(name):
                return f"handed  to {name or 'another agent'}"
            case events.Resumed(cause):
                return f"resumed after {'a crash' if cause == 'crash' else 'an earlier session'}"
            case (
                events.ReplyTimed()
                | events.SpeechEnded()
                | events.SpeechProgressed()
                | events.CallerWords()
                | events.Interrupted()
                | events.DraftDropped()
                | events.StateChanged()
                | events.Closed()
            ):
                pass
            case _:
                assert_never(event)
        return None

    def _format_tool_state(self, record: ToolCallRecord) -> str | None:
        tool_call = record.call
        if record.state in ("queued", self._tool_states.get(tool_call.id)):
            return None
        self._tool_states[tool_call.id] = record.state
        output = f": {_collapse_whitespace(record.output)}" if record.output else ""
        return f"tool    {tool_call.name}({tool_call.arguments}) {record.state}{output}"


def _collapse_whitespace(text: str) -> str:
    return " ".join(text.split())
