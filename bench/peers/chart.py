# mypy: disable-error-code="import-not-found"
"""Renders each headline metric as a bar chart with a linear scale from zero."""

import math
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bench.peers.configurations import CONFIGURATIONS
from bench.peers.metrics import HEADLINE_METRICS, Metric, MetricRow, MetricTable
from bench.peers.results import CONFIGURATION_TITLES
from bench.reporting import format_cell

_BAR_COLOURS = ("#0b6bcb", "#6b7280", "#b6bbc4", "#6b7280", "#b6bbc4")
_COLUMN_COUNT = 3
_WIDTH_INCHES = 10
_ROW_HEIGHT_INCHES = 1.7
_FOOTER_HEIGHT_INCHES = 0.3
_AXIS_SCALE = 1.22  # The axis extends past the longest bar, to leave space for its label.
_STYLE = {"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "cueline", "font.family": "sans-serif"}


def write_chart(table: MetricTable, path: Path) -> None:
    """Write a grid with one bar chart per headline metric in `table`."""
    metric_names = [name for name in HEADLINE_METRICS if name in table]
    row_count = max(1, math.ceil(len(metric_names) / _COLUMN_COUNT))
    height_inches = _ROW_HEIGHT_INCHES * row_count + _FOOTER_HEIGHT_INCHES
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(_WIDTH_INCHES, height_inches), layout="constrained")
        for index, name in enumerate(metric_names):
            axes = figure.add_subplot(row_count, _COLUMN_COUNT, index + 1)
            _draw_metric(axes, HEADLINE_METRICS[name], table[name], has_labels=index % _COLUMN_COUNT == 0)
        figure.supxlabel("Shorter is better, unless marked.", fontsize=9)
        figure.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None)


def _draw_metric(axes: Axes, metric: Metric, row: MetricRow, *, has_labels: bool) -> None:
    values = [row[configuration] for configuration in CONFIGURATIONS]
    bar_lengths = [value or 0 for value in values]
    title_suffix = " (more is better)" if metric.target and metric.target.is_higher_better else ""
    bars = axes.barh(list(CONFIGURATION_TITLES.values()), bar_lengths, color=_BAR_COLOURS, height=0.7)
    axes.bar_label(bars, [format_cell(value) for value in values], padding=3)
    axes.set_title(metric.title + title_suffix, loc="left", fontsize=10, fontweight="bold", pad=8)
    axes.set(xlim=(0, _AXIS_SCALE * max(bar_lengths) or 1), xticks=[])
    axes.invert_yaxis()
    axes.tick_params(length=0, labelleft=has_labels)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
