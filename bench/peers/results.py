"""The saved form of a benchmark run, and its Markdown report."""

from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

import msgspec

from bench.peers.configurations import CONFIGURATIONS
from bench.peers.metrics import HEADLINE_METRICS, METRICS, MetricTable, evaluate_target
from bench.reporting import describe_hardware, format_cell, format_table

CONFIGURATION_TITLES = dict(
    zip(CONFIGURATIONS, ("Cueline", "LiveKit", "LiveKit tuned", "Pipecat", "Pipecat tuned"), strict=True)
)


class Results(msgspec.Struct, kw_only=True):
    """The contents of the `--save` file."""

    metrics: MetricTable = msgspec.field(name="figures")
    notes: list[str]
    versions: dict[str, str]
    hardware: str = msgspec.field(default_factory=describe_hardware)
    date: str = msgspec.field(default_factory=lambda: datetime.now(UTC).date().isoformat())
    options: dict[str, Any]
    samples: dict[str, Any]

    @classmethod
    def read_json(cls, path: Path) -> Self:
        """Load the results that `write_json` saved."""
        return msgspec.json.decode(path.read_bytes(), type=cls)

    def write_json(self, path: Path) -> None:
        """Save the results as one line of JSON."""
        path.write_bytes(msgspec.json.encode(self) + b"\n")

    def format_markdown(self) -> str:
        """Return the headline metrics, the other metrics, the notes and the conditions of the run."""
        versions = ", ".join(f"{name} {version}" for name, version in self.versions.items())
        inputs = f"the `{self.options['phrases']}` phrases and seed {self.options['seed']}"
        sections = [
            self._format_table([name for name in self.metrics if name in HEADLINE_METRICS]),
            self._format_table([name for name in self.metrics if name not in HEADLINE_METRICS]),
            "\n".join(f"- {note}" for note in self.notes),
            f"Measured on {self.date} with {inputs}.\n{versions}.\n{self.hardware}.",
        ]
        return "\n\n".join(section for section in sections if section)

    def _format_table(self, metric_names: Sequence[str]) -> str:
        if not metric_names:
            return ""
        header = ["Figure", *CONFIGURATION_TITLES.values(), "Target", "Result"]
        return format_table(header, map(self._build_row, metric_names))

    def _build_row(self, metric_name: str) -> list[str]:
        values = [format_cell(self.metrics[metric_name][configuration]) for configuration in CONFIGURATIONS]
        row = [METRICS[metric_name].title, *values]
        result = evaluate_target(metric_name, self.metrics)
        if result is None:
            return [*row, "", ""]
        status = "met" if result.is_met else "MISSED"
        return [*row, result.target_text, f"{result.measured_text}, {status}"]
