"""The rule that makes writes happen once: which tool calls are suspected duplicates, and why."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

from cueline.actors.tools.ledger import ToolExecution
from cueline.actors.truncation import truncate_result

Cause = Literal["same reply", "same in flight", "other in flight", "same", "withheld", "unknown", "corrected"]

IN_FLIGHT_REFUSAL_PREFIX = "NOT run, because another call of this tool had not ended."
_ENDED_REFUSAL_PREFIX = "NOT run, because it may duplicate an earlier call."
_STATES_WITH_POSSIBLE_EFFECT = ("queued", "running", "done", "unknown")
_MAX_SUSPECTS_SHOWN = 3
_MAX_RESULT_CHARS = 500
_EXPLANATIONS: dict[Cause, str] = {
    "same reply": "Another call in the same reply has the same arguments.",
    "same in flight": "The call that was in progress has the same arguments.",
    "other in flight": "The call with {arguments} was in progress, and may be this request in other words.",
    "same": "The earlier call with {arguments} is the same. Its outcome: {result}",
    "withheld": "The arguments of an earlier call are withheld, and may be the same. Its outcome: {result}",
    "unknown": "The call with {arguments} has an unknown outcome, and may be this request in other words.",
    "corrected": "The call with {arguments} ran on words that were corrected since. Its outcome: {result}",
}
_RETRY_NOW = 'Only if the caller wants this call as well, or wants it redone, call again with "again": true.'
_RETRY_AFTER_RESULT = (
    'Only if the caller wants a second one, call again with "again": true once it has ended.'
)
_RETRY_REPEATABLE = "Only if the caller wants a second one, call again once it has ended."


@dataclass(frozen=True, slots=True)
class Suspect:
    """An earlier tool call that a new one may duplicate."""

    earlier: ToolExecution
    cause: Cause


def find_suspects(
    new: ToolExecution, ledger: Sequence[ToolExecution], evicted_ids: Collection[str]
) -> list[Suspect]:
    """Return the earlier calls for which `new` must be refused, the latest first.

    The `again` flag overrides each one that the model could see. `evicted_ids` are those that were
    no longer in its request.
    """
    suspects: list[Suspect] = []
    for earlier in reversed(ledger):
        cause = _get_cause(new, earlier)
        is_older_copy = cause == "same" and any(suspect.cause == "same" for suspect in suspects)
        if cause and (not is_older_copy or earlier.public_state == "unknown"):
            suspects.append(Suspect(earlier, cause))
    return [suspect for suspect in suspects if not _is_overridden(suspect, new, evicted_ids)]


def describe_refusal(new: ToolExecution, suspects: Sequence[Suspect]) -> str:
    """Return the reason that the model reads, and the step that would run the call."""
    is_in_flight = any(suspect.earlier.is_in_flight for suspect in suspects)
    sentences = [IN_FLIGHT_REFUSAL_PREFIX if is_in_flight else _ENDED_REFUSAL_PREFIX]
    for suspect in suspects[:_MAX_SUSPECTS_SHOWN]:
        result = truncate_result(suspect.earlier.output, _MAX_RESULT_CHARS)
        sentences.append(
            _EXPLANATIONS[suspect.cause].format(arguments=suspect.earlier.tool_call.arguments, result=result)
        )
    if new.tool.kind == "repeatable":
        sentences.append(_RETRY_REPEATABLE)
    elif any(suspect.cause == "same in flight" for suspect in suspects):
        sentences.append(_RETRY_AFTER_RESULT)
    else:
        sentences.append(_RETRY_NOW)
    return "\n".join(dict.fromkeys(sentences))


def _get_cause(new: ToolExecution, earlier: ToolExecution) -> Cause | None:
    if (
        new.tool.kind == "read"
        or earlier.tool.name != new.tool.name
        or earlier.public_state not in _STATES_WITH_POSSIBLE_EFFECT
    ):
        return None
    # The model may repeat "Bob" as "bob".
    has_same_arguments = earlier.deduplication_key.casefold() == new.deduplication_key.casefold()
    is_in_same_reply = earlier.draft_id == new.draft_id
    if earlier.is_in_flight and has_same_arguments and not is_in_same_reply:
        return "same in flight"
    if new.tool.kind == "repeatable":
        return None
    if is_in_same_reply:
        return "same reply" if has_same_arguments else None
    if earlier.is_in_flight:
        return "other in flight"  # the arguments "15:00" and "3 pm" may be the same request
    if has_same_arguments:
        return "same"
    if earlier.has_withheld_arguments:
        return "withheld"
    if earlier.public_state == "unknown":
        return "unknown"
    return "corrected" if earlier.is_transcript_corrected and earlier.turn_id == new.turn_id else None


def _is_overridden(suspect: Suspect, new: ToolExecution, evicted_ids: Collection[str]) -> bool:
    if not new.has_again_flag or (suspect.cause == "same in flight" and new.tool.kind == "write"):
        return False
    evidence = [suspect.earlier]
    if (refused := suspect.earlier.refused_duplicate) and refused.draft_id != new.draft_id:
        evidence.append(refused)
    return any(execution.tool_call.id not in evicted_ids for execution in evidence)
