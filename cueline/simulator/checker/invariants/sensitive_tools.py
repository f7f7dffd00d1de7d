"""Sensitive tools: the arguments and the result of a sensitive tool are not written to the journal."""

from collections.abc import Iterator

from cueline.simulator.checker.analysis.call_analysis import CallAnalysis
from cueline.simulator.checker.analysis.disclosure import get_journal_bytes, get_public_text

_MIN_SECRET_CHARS = 6  # a shorter value may be in the journal by coincidence


def check_sensitive_tools(analysis: CallAnalysis) -> Iterator[str]:
    """Yield each violation of the `sensitive tools` guarantee."""
    record = analysis.record
    sensitive_runs = [run for run in record.runs if run.tool.sensitive]
    if not (sensitive_runs and record.appends):
        return
    journal_bytes = get_journal_bytes(record)
    public_text = get_public_text(record, {run.tool.name for run in sensitive_runs})
    for run in sensitive_runs:
        for secret in (*run.args.values(), run.text):
            if not isinstance(secret, str) or len(secret) < _MIN_SECRET_CHARS or secret in public_text:
                continue
            if secret.encode(errors="surrogatepass") in journal_bytes:
                yield f"the journal contains {secret!r}, from {run.tool.name}"
