"""Applies the effect of a tool result, and adds what it did to the text that the model reads."""

from msgspec.structs import replace

from cueline.actors.tools import result_text
from cueline.actors.tools.agent_stack import AgentStack
from cueline.actors.tools.end_call import EndCallController
from cueline.messages.end_call import EndCallEffect, EndCallRequested
from cueline.messages.tools import HandoffEffect, ToolEnded


def apply_handoff_effect(ended: ToolEnded, effect: HandoffEffect, agent_stack: AgentStack) -> ToolEnded:
    """Hand off, and return the `ended` to record. Without a result, a greeting is the whole reply."""
    has_greeting = agent_stack.apply_effect(effect, ended.execution_id)
    if effect.has_result:
        return ended
    output = result_text.describe_handoff(effect.agent_name)
    return replace(ended, output=output, verbatim_text="" if has_greeting else None)


def apply_end_call_effect(
    ended: ToolEnded, effect: EndCallEffect, tool_call_id: str, controller: EndCallController
) -> ToolEnded:
    """Request the hang-up or transfer unless a later turn cancels it, and return `ended` to be recorded."""
    is_transfer = effect.transfer_target is not None
    if controller.turn_context.is_superseded(tool_call_id, is_transfer=is_transfer):
        return replace(ended, output=f"{ended.output}\n{result_text.NOT_ENDED}".strip())
    request = EndCallRequested(
        request_id=tool_call_id,
        reason="transferred" if is_transfer else "application",
        transfer_target=effect.transfer_target,
        goodbye=effect.goodbye or "",
    )
    is_accepted = controller.submit_request(request)
    has_goodbye = effect.goodbye is not None or controller.turn_context.has_preamble(tool_call_id)
    needs_goodbye = is_accepted and not has_goodbye
    description = result_text.describe_end_call(is_transfer=is_transfer, needs_goodbye=needs_goodbye)
    needs_reply = needs_goodbye or bool(ended.output)  # a result is always reported
    return replace(
        ended,
        output=f"{ended.output}\n{description}".strip(),
        verbatim_text=ended.verbatim_text if needs_reply else "",
    )
