"""Groups the unexpected tool exceptions of many seeds by their origin."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from cueline.simulator.tool_exceptions import ToolException


@dataclass
class ExceptionSummary:
    """The exceptions of one type that one tool raised from one line."""

    seed: int
    """The seed in which `first` was raised."""
    first: ToolException
    count: int = 0

    def __str__(self) -> str:
        return f"seed {self.seed} ({self.count} in all seeds): {self.first}"


class ExceptionLog:
    """Collects tool exceptions. Iteration yields one summary for each tool, exception type and location."""

    def __init__(self) -> None:
        self._summaries: dict[tuple[str, str, str], ExceptionSummary] = {}

    def add_run(self, seed: int, exceptions: Iterable[ToolException]) -> None:
        """Add the `exceptions` from the session of `seed`."""
        for exception in exceptions:
            origin = (exception.tool, exception.type, exception.location)
            summary = self._summaries.setdefault(origin, ExceptionSummary(seed, exception))
            summary.count += 1

    def __iter__(self) -> Iterator[ExceptionSummary]:
        return iter(self._summaries.values())

    def __len__(self) -> int:
        return len(self._summaries)
