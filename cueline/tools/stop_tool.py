"""The built-in tool with which the model stops a cancellable one. The ToolExecutor implements it."""

from collections.abc import Sequence
from typing import Literal

from cueline.actors.tools import result_text
from cueline.messages.tools import STOP_TOOL_NAME
from cueline.tools.context import ToolContextBase
from cueline.tools.definition import Tool
from cueline.tools.signature import Signature


def index_with_stop_tool(tools: Sequence[Tool]) -> dict[str, Tool]:
    """Return `tools` by name, with the stop tool if any of them is cancellable."""
    tools_by_name = {tool.name: tool for tool in tools}
    if cancellable_names := tuple(tool.name for tool in tools if tool.cancellable):

        def stop(name: str) -> None:
            """Only its signature is used."""

        stop.__annotations__["name"] = Literal[cancellable_names]
        tools_by_name[STOP_TOOL_NAME] = Tool(
            name=STOP_TOOL_NAME,
            description=result_text.STOP_DESCRIPTION,
            function=stop,
            signature=Signature(stop, ToolContextBase),
            kind="repeatable",
            timeout_ms=10_000,
        )
    return tools_by_name
