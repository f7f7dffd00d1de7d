"""Reports unexpected exceptions in an application's tools, which the runtime catches."""

import itertools
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from cueline.simulator.checker.record import ObservedToolRun
from cueline.tools.definition import NoAnswerError

_PACKAGE_DIRECTORY = Path(__file__).parents[1]


class ScriptedToolError(RuntimeError):
    """The exception of a scripted tool's `raises` key."""


@dataclass(frozen=True)
class ToolException:
    """An unexpected exception in one execution of the tool named `tool`."""

    tool: str
    time_ms: int
    type: str
    """The name of the exception's class."""
    location: str
    """The file and line that raised it, as `path:line`."""
    traceback: str

    def __str__(self) -> str:
        return f"tool {self.tool} raised {self.type} at {self.time_ms} ms\n{self.traceback}"


def find_tool_exceptions(runs: Sequence[ObservedToolRun]) -> list[ToolException]:
    """Return one entry for each run that raised, except for a scripted `raises` or an unanswered prompt."""
    return [
        _describe_exception(run, run.exception)
        for run in runs
        if run.exception is not None and not isinstance(run.exception, ScriptedToolError | NoAnswerError)
    ]


def _describe_exception(run: ObservedToolRun, error: BaseException) -> ToolException:
    summary = traceback.TracebackException.from_exception(error)
    type_name = type(error).__name__
    frames = [*itertools.dropwhile(_is_runtime_frame, summary.stack)] or summary.stack
    summary.stack = traceback.StackSummary.from_list(frames)
    if run.tool.sensitive:  # The exception's message may contain an argument.
        text = "".join((*summary.stack.format(), f"{type_name} (its text is withheld)"))
    else:
        text = "".join(summary.format()).rstrip()
    return ToolException(
        tool=run.tool.name,
        time_ms=run.start if run.end is None else run.end,
        type=type_name,
        location=f"{frames[-1].filename}:{frames[-1].lineno}",
        traceback=text.encode(errors="backslashreplace").decode(),
    )


def _is_runtime_frame(frame: traceback.FrameSummary) -> bool:
    path = Path(frame.filename)
    if not path.is_relative_to(_PACKAGE_DIRECTORY):
        return False
    return path.relative_to(_PACKAGE_DIRECTORY).parts[0] != "examples"
