"""Helpers for loading and calling MCP tools."""

import asyncio
import json
import os
from contextlib import suppress
from types import SimpleNamespace

from mcp import Client, types
from mcp.server import Server


def load_tools(mcp_tools):
    return {tool.name: tool for tool in asyncio.run(mcp_tools.load())}


async def invoke_tool(tool, progress=print, **arguments):
    validated, _ = tool.parse_arguments(json.dumps(arguments))
    context = SimpleNamespace(idempotency_key="key", progress=progress)
    return await tool(**validated, **{tool.signature.context_parameter: context})


def invoke_on_new_loop(tool, **arguments):
    """Call `tool` on a new event loop, as each LiveKit job does."""
    return asyncio.run(invoke_tool(tool, **arguments), debug=True)


def is_running(pid):
    with suppress(ProcessLookupError):
        os.kill(pid, 0)
        return True
    return False


def serve_tool_pages(*pages):
    """Return a client factory. Each of `pages` maps tool names to schemas. Each tool returns its name."""

    async def list_tools(_, params):
        page_index = int(params.cursor) if params and params.cursor else 0
        tools = [
            types.Tool(name=name, input_schema={"type": "object", **schema})
            for name, schema in pages[page_index].items()
        ]
        next_cursor = str(page_index + 1) if page_index + 1 < len(pages) else None
        return types.ListToolsResult(tools=tools, next_cursor=next_cursor)

    async def call_tool(_, params):
        return types.CallToolResult(content=[types.TextContent(text=params.name)])

    return lambda: Client(Server("listing", on_list_tools=list_tools, on_call_tool=call_tool))
