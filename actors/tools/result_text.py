"""The texts that the model reads for a tool call that has no ordinary result."""

from collections.abc import Iterable

READ_FAILED = "Failed: the lookup ran into an error."
READ_TIMED_OUT = "Failed: the lookup took too long."
CANCELLED = "Cancelled before it finished."
NOT_STORED = "Failed: it could not be recorded, so it was not started."
UNCONFIRMED = (
    "NOT run yet: it is read back to the caller for you, so do not ask them yourself. If they agree, make the"
    " same call again. If they want something else, call with that."
)
DROPPED_PREFIX = "NOT run: it was dropped, because"
INTERRUPTED = "the agent was interrupted before it started"
PREAMBLE_NOT_PLAYED = "the words before it were not played to their end"
REPLY_OUTDATED = "its reply was outdated or cut off before the call could start"
SESSION_CLOSED = "the phone call ended before it started"
SESSION_RESTARTED = "the session restarted before it completed"
STEP_LIMIT_REACHED = "NOT run: the limit on tool steps was reached, so this reply could not call a tool."
INPUT_LOST = (
    "NOT run: the caller's last speech was not transcribed in full, so they were asked to repeat it."
    " It may have changed the request, so take the arguments only from what they say next."
)
INPUT_ARRIVED = "The caller's last speech is now transcribed in full. Act on it."
AWAITS_ANSWER = (
    "NOT run: the caller has been asked to confirm it, and has not answered yet. Only if they want a second"
    ' one, make the call with "again": true after the first has run.'
)
HANDOFF_FAILED = "The call could NOT be handed over, so you are still the one speaking."
NOT_ENDED = "The call was NOT ended or transferred, because the caller spoke meanwhile. Answer them first."
RESULT_NOT_SERIALIZABLE = "The tool ran, but its result could not be serialized, so no details are known."
RAISED = "it ran into an error"
CONFIRMATION_PROMPT_FAILED = "it could not be read back, so it was not started."
TOOL_REMOVED = "it was not started, because the agent changed before the caller could confirm it."
AGENT_NOT_READY = "it was not started, because the agent is still being set up. It can be tried again later."
AGENT_UPDATED = "it was not started, because the agent changed first. Call again if you still have the tool."
TRANSFERRED = "The caller was transferred."
ARGUMENTS_UNREADABLE = "The arguments could not be read."
STOP_DESCRIPTION = "Stop a tool that is still in progress. Use it only if the caller asks."


def describe_failure(reason: str) -> str:
    """Return the text for a tool call that failed and had no effect."""
    return f"Failed: {reason}"


def describe_invalid_arguments(validation_error: str) -> str:
    """Return the text for a tool call whose arguments failed validation."""
    return f"NOT run. {validation_error}\nCorrect the call and send it again."


def describe_missing_tool(name: str, available_names: Iterable[str]) -> str:
    """Return the text for a call of the tool `name`, which is not among `available_names`."""
    return f"NOT run: there is no tool named {name!r}. The tools are: {', '.join(available_names) or 'none'}."


def describe_unknown(cause: str) -> str:
    """Return the text for a write that may or may not have taken effect."""
    return f"Outcome unknown: {cause}, so it may or may not have taken effect. Say that it is unconfirmed."


def describe_drop(cause: str) -> str:
    """Return the text for a tool call that was dropped before it started."""
    return f"{DROPPED_PREFIX} {cause}. It had no effect. Call again only if the caller still wants it."


def describe_stop(name: str, target_count: int) -> str:
    """Return the result of the stop tool, which cancelled `target_count` executions of the tool `name`."""
    return (
        f"Asked {name} to stop; its own outcome says whether it did."
        if target_count
        else f"{name} is not running."
    )


def describe_handoff(name: str) -> str:
    """Return the text that the agent `name` reads after a handoff with no result."""
    addressee = f"you ({name})" if name else "you"
    return f"The call has been handed over, and {addressee} now have it. Carry on from here."


def describe_end_call(*, is_transfer: bool, needs_goodbye: bool) -> str:
    """Return the text for a tool result that has requested a hang-up or a transfer."""
    goodbye = "Say a short goodbye." if needs_goodbye else "The goodbye is taken care of."
    return (
        f"{goodbye} Then the call {'is transferred' if is_transfer else 'ends'}."
        " If the caller speaks first, it does NOT, and needs a new call of this tool."
    )


def describe_refused_transfer(cause: str) -> str:
    """Return the reply instructions for a transfer that the transport refused."""
    return f"The transfer did not go through, and the caller is still with you. Tell them so. {cause}"


def describe_unknown_transfer(*, timed_out: bool) -> str:
    """Return the reply instructions for a transfer that may or may not have taken effect."""
    cause = "timed out" if timed_out else "ran into an error"
    return (
        f"Outcome unknown: the transfer {cause}, so it may or may not have taken effect."
        " Check whether the caller is still with you, and say that the transfer is unconfirmed."
    )
