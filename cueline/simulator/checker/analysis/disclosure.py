"""Extracts the text that the invariants about secrets search."""

from cueline.simulator.checker.record import SessionRecord


def get_journal_bytes(record: SessionRecord) -> bytes:
    """Return every entry that was passed to the journal, joined by newlines."""
    return b"\n".join(entry for append in record.appends or () for entry in append.entries)


def get_public_text(record: SessionRecord, sensitive_tool_names: set[str]) -> str:
    """Return all the text that is allowed to reach the journal, even if it equals a secret."""
    texts = [transcript.text for transcript in record.transcripts]
    texts += (api_call.text for api_call in record.api_calls)
    texts += (attempt.text for attempt in record.requests)
    texts += (prompt.text for prompt in record.confirmation_prompts)
    texts += (
        tool_call.arguments
        for attempt in record.requests
        for tool_call in attempt.tool_calls
        if tool_call.name not in sensitive_tool_names
    )
    texts += (f"{run.verbatim_text} {run.text}" for run in record.runs if not run.tool.sensitive)
    return "\n".join(texts)
