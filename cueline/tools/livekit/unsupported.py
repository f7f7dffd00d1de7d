"""Error messages for the LiveKit features that Cueline does not support, each with an alternative."""

import warnings
from typing import NoReturn

HANDOFF_FEATURE = "a handoff to another Agent"

_DEFAULT_ALTERNATIVE = "context.cueline is Cueline's own ToolContext, and context.cueline.session its Session"
_USERDATA_ALTERNATIVE = "pass it to the Session in userdata"

_ALTERNATIVES = {
    "wait_for_playout": "declare the tool with cueline.tool(..., after_speech=True)",
    "with_filler": 'declare the tool with cueline.tool(..., filler="One moment.")',
    "speech_handle": "a tool is tied to no speech; use after_speech=True, or the handle from session.say()",
    "function_call": "context.cueline.idempotency_key names this run",
    "foreground": "await context.session.say(...), which plays ahead of the tool's reply",
    "session.history": "context.cueline.session.history holds Cueline's chat messages",
    "session.agent_state": "read context.cueline.session.state",
    "session.current_speech": "keep the handle that session.say() returns",
    "session.aclose": "call context.session.shutdown()",
    "session.on": "read context.cueline.session.events()",
    "session.update_agent": "return a cueline.Agent from the tool",
    "session.current_agent": "read context.cueline.session.agent",
    "session.room_io": f"to reach the room, {_USERDATA_ALTERNATIVE}",
    **dict.fromkeys(("session.stt", "session.llm", "session.tts"), _USERDATA_ALTERNATIVE),
    "session.say(audio=...)": "call context.cueline.say(text, audio=Speech(...))",
    "session.say(add_to_chat_ctx=...)": "the history holds all that the caller hears; leave this out",
    "session.say(<stream>)": "pass the whole text as a str",
    "session.generate_reply(user_input=...)": "call context.cueline.session.send_text(...)",
    HANDOFF_FEATURE: "return a cueline.Agent in its place",
    "self.session": "add the parameter `context: RunContext`, and use context.session",
}


def describe_unsupported(feature: str) -> str:
    """Return an error message that names `feature` and its Cueline alternative."""
    alternative = _ALTERNATIVES.get(feature, _DEFAULT_ALTERNATIVE)
    return f"LiveKit's `{feature}` does not carry over to Cueline: {alternative}"


def reject_feature(
    feature: str, error_class: type[Exception] = TypeError, *, stacklevel: int = 3
) -> NoReturn:
    """Raise `error_class` for `feature`, and emit a `RuntimeWarning` at `stacklevel`.

    The warning is needed because a tool's exception reaches only Cueline's log, which is off by default.
    """
    message = describe_unsupported(feature)
    warnings.warn(message, RuntimeWarning, stacklevel=stacklevel)
    raise error_class(message)
