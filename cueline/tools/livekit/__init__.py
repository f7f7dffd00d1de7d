"""Runs a LiveKit `@function_tool` as the function of a Cueline tool."""

import inspect
import typing
from collections.abc import Callable
from typing import Any

from cueline.extras import require_extra
from cueline.tools.definition import ToolError, Verbatim
from cueline.tools.livekit.compatibility import find_unsupported_features
from cueline.tools.livekit.run_context import ToolRunContext
from cueline.tools.livekit.signature import LiveKitSignature
from cueline.tools.livekit.unsupported import HANDOFF_FEATURE, describe_unsupported, reject_feature

with require_extra("livekit"):
    from livekit.agents import Agent, llm


class LiveKitTool:
    """Adapts a LiveKit function tool. `after_speech` is the `@tool` option of that name.

    Raises:
        TypeError: `tool` is not a function tool, or its source uses a feature that Cueline does not support.
    """

    def __init__(self, tool: object, *, after_speech: bool) -> None:
        if isinstance(tool, llm.Toolset):
            raise TypeError(f"{tool.id} is a Toolset; set it up, then pass its tools: tools=[*toolset.tools]")
        if not isinstance(tool, llm.FunctionTool | llm.RawFunctionTool):
            raise TypeError(f"of LiveKit's tools, Cueline runs only a @function_tool, not {tool!r}")
        self._tool = tool
        self._after_speech = after_speech
        self.name = tool.id
        self.is_cancellable = llm.ToolFlag.CANCELLABLE in tool.info.flags
        self.needs_instance = next(iter(inspect.signature(tool).parameters), None) == "self"
        self.signature = LiveKitSignature(tool.__get__(object()) if self.needs_instance else tool)
        if features := self._find_unsupported_features():
            messages = [f"Tool {self.name}: {describe_unsupported(feature)}" for feature in features]
            raise TypeError("\n".join(messages))

    async def run(self, /, *instance: object, **arguments: Any) -> object:
        """Call the tool with validated `arguments`, and convert its result or LiveKit's exceptions.

        `instance` holds the `self` argument of an unbound method, and is otherwise empty.
        """
        context_parameter = self.signature.context_parameter
        run_context = None
        if context_parameter and context_parameter in arguments:
            run_context = ToolRunContext(arguments.pop(context_parameter), after_speech=self._after_speech)
        keyword_arguments = self.signature.restore_arguments(arguments)
        if context_parameter and run_context:
            keyword_arguments[context_parameter] = run_context
        try:
            result = await self._tool(*instance, **keyword_arguments)
            if isinstance(result, Exception):  # LiveKit treats a returned exception as raised.
                raise result
        except llm.ToolError as error:
            raise ToolError(error.message) from error
        except llm.StopResponse:
            result = None
        is_reply_requested = run_context is not None and run_context.session.is_reply_requested
        return _convert_result(result, is_reply_requested=is_reply_requested)

    def _find_unsupported_features(self) -> list[str]:
        function: Callable[..., Any] = inspect.unwrap(self._tool)
        features = list(
            find_unsupported_features(
                function,
                self.signature.context_parameter,
                after_speech=self._after_speech,
                # LiveKit has no public attribute for the instance of a bound tool.
                is_agent_method=isinstance(self._tool._instance, Agent),
            )
        )
        if _contains_agent_type(typing.get_type_hints(self._tool).get("return")):
            features.append(HANDOFF_FEATURE)
        return list(dict.fromkeys(features))


def _contains_agent_type(annotation: object) -> bool:
    if type_arguments := typing.get_args(annotation):
        return any(map(_contains_agent_type, type_arguments))
    return isinstance(annotation, type) and issubclass(annotation, Agent)


def _convert_result(result: object, *, is_reply_requested: bool) -> object:
    """As in LiveKit, a tool that returns None gets no reply."""
    values = result if isinstance(result, list | tuple | set | frozenset) else (result,)
    if any(isinstance(value, Agent) for value in values):
        reject_feature(HANDOFF_FEATURE)
    is_reply_required = result is not None
    if isinstance(result, llm.ToolResult):
        is_reply_required = result.reply_required
        result = result.output
    return result if is_reply_required or is_reply_requested else Verbatim("", result)
