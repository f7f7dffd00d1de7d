"""Exposes the tools of an MCP server as Cueline tools."""

import dataclasses
import hashlib
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, cast

from loguru import logger

from cueline.extras import require_extra
from cueline.tools import ToolOptions, tool
from cueline.tools.context import ToolContextBase
from cueline.tools.definition import Tool, ToolError

with require_extra("mcp"):
    from mcp import types

    from cueline.mcp.connection import Connection, Server
    from cueline.mcp.results import format_result
    from cueline.mcp.schema import CONTEXT_PARAMETER, InvalidSchemaError, SchemaSignature

__all__ = ["IDEMPOTENCY_KEY", "MCPTools"]

IDEMPOTENCY_KEY = "cueline/idempotency-key"
"""The key in a request's `_meta` that holds `ToolContext.idempotency_key`."""

_MAX_TOOL_NAME_LENGTH = 64
_NAME_DIGEST_LENGTH = 6
_DEFAULT_TIMEOUT_MS = 30_000
_MAX_PROGRESS_CHARS = 8000


class MCPTools:
    """The tools of one MCP server.

    Use it as `async with MCPTools(server) as tools:`, or keep one and await `load()` in each session.

    Args:
        server: A URL, a command, `StdioServerParameters`, a function that returns the SDK's `Client`, or a
            `Client` or `ClientSession` that the application keeps open.
        trusted: Whether to accept the server's `readOnlyHint`. Otherwise tools are writes by default.
        only: The server's names of the tools to load. The default is all of them.
        options: `@tool` options, by the server's tool names.
        refused: Returns whether the text of an error result means that the tool had no side effect.
        max_result_chars: The length at which a result is truncated. The default is no limit.
        connect_seconds: The timeout for connecting and listing the tools.

    Raises:
        TypeError: `only` is a string, or `refused` is not callable.
        ValueError: `server` has none of these forms, or `max_result_chars` or `connect_seconds` is not
            positive.
    """

    def __init__(
        self,
        server: Server,
        *,
        trusted: bool = False,
        only: Collection[str] | None = None,
        options: Mapping[str, ToolOptions] | None = None,
        refused: Callable[[str], bool] | None = None,
        max_result_chars: int | None = None,
        connect_seconds: float = 20,
    ) -> None:
        if isinstance(only, str):
            raise TypeError(f"only must be a list of names, not one string: {only!r}")
        if refused is not None and not callable(refused):
            raise TypeError(f"refused must be a function that takes the error text, got {refused!r}")
        if max_result_chars is not None and max_result_chars < 1:
            raise ValueError(f"max_result_chars must be at least 1, got {max_result_chars}")
        if connect_seconds <= 0:
            raise ValueError(f"connect_seconds must be above 0, got {connect_seconds}")
        self._is_trusted = trusted
        self._selected_names = only
        self._options_by_name = options or {}
        self._is_rejection = refused
        self._max_result_chars = max_result_chars
        self._connection = Connection(server, connect_timeout_s=connect_seconds)
        self._tools: list[Tool] | None = None

    async def load(self) -> list[Tool]:
        """Return the tools, which work on any event loop in any thread. The first success is cached.

        Raises:
            ConnectionError: The server could not be reached, or did not respond within `connect_seconds`.
            ValueError: `only` or `options` names a tool that is missing or has an invalid schema, or a
                write is declared `cancellable`.
            TypeError: `options` contains an unknown option.
            RuntimeError: `aclose()` was called before the tools were loaded.
        """
        if self._tools is None:
            self._tools = self._build_tools(await self._connection.list_tools())
        return list(self._tools)

    async def aclose(self) -> None:
        """Close the connection and stop its child process.

        Otherwise that happens when this object and its tools are garbage-collected, or at exit.
        """
        await self._connection.aclose()

    async def __aenter__(self) -> list[Tool]:
        try:
            return await self.load()
        except BaseException:
            await self.aclose()
            raise

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def _build_tools(self, definitions: Sequence[types.Tool]) -> list[Tool]:
        definitions_by_name = {definition.name: definition for definition in definitions}
        required_names = {*(self._selected_names or ()), *self._options_by_name}
        if missing_names := required_names - definitions_by_name.keys():
            available_names = ", ".join(definitions_by_name) or "none"
            raise ValueError(f"The MCP server has no tool {min(missing_names)!r}. It has: {available_names}")
        tools = []
        for name, sanitized_name in _sanitize_names(definitions_by_name).items():
            if self._selected_names is not None and name not in self._selected_names:
                continue
            try:
                tools.append(self._build_tool(definitions_by_name[name], sanitized_name))
            except InvalidSchemaError as error:
                if name in required_names:
                    raise ValueError(f"MCP tool {name}: {error}") from None
                logger.warning("The MCP tool {} is skipped: {}", name, error)
        return tools

    def _build_tool(self, definition: types.Tool, name: str) -> Tool:
        signature = SchemaSignature(definition.description or definition.title or "", definition.input_schema)
        options = self._options_by_name.get(definition.name, {})
        is_read_only = self._is_read_only(definition, options)
        if options.get("cancellable") and not is_read_only:
            raise ValueError(
                f"MCP tool {definition.name}: cancellable=True requires a read-only tool, "
                "because a server does not report whether a cancelled request had an effect"
            )
        remote_tool = _RemoteTool(
            connection=self._connection,
            name=definition.name,
            signature=signature,
            is_read_only=is_read_only,
            is_rejection=self._is_rejection,
            max_result_chars=self._max_result_chars,
        )
        base_tool = Tool(
            name=name,
            description=signature.description,
            function=remote_tool.run,
            signature=signature,
            kind="write",
            timeout_ms=_DEFAULT_TIMEOUT_MS,
        )
        resolved_options: ToolOptions = {**options, "read_only": is_read_only}
        return tool(base_tool, **resolved_options)

    def _is_read_only(self, definition: types.Tool, options: ToolOptions) -> bool:
        if "read_only" in options:
            return options["read_only"]
        if options.get("repeatable") or not self._is_trusted:
            return False
        return bool(definition.annotations and definition.annotations.read_only_hint)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _RemoteTool:
    connection: Connection
    name: str
    signature: SchemaSignature
    is_read_only: bool
    is_rejection: Callable[[str], bool] | None
    max_result_chars: int | None

    async def run(self, /, **arguments: Any) -> str | None:
        """Call the tool on the server, and return its result as text."""
        context: ToolContextBase = arguments.pop(CONTEXT_PARAMETER)

        async def report_progress(progress: float, total: float | None, message: str | None) -> None:
            count_text = f"{progress:g} of {total:g}" if total else f"{progress:g} so far"
            progress_text = f"{message} ({count_text})" if message else count_text
            max_chars = self.max_result_chars or _MAX_PROGRESS_CHARS
            context.progress(progress_text[:max_chars])

        result = await self.connection.call_tool(
            self.name,
            self.signature.restore_argument_names(arguments),
            meta=cast(types.RequestParamsMeta, {IDEMPOTENCY_KEY: context.idempotency_key}),
            on_progress=report_progress,
            is_read_only=self.is_read_only,
        )
        text = format_result(result, max_chars=self.max_result_chars)
        if not result.is_error:
            return text or None
        # A server reports a crash in the middle of a write in the same way as a rejection.
        if self.is_read_only or (self.is_rejection and self.is_rejection(text)):
            raise ToolError(text or "the server gave no reason")
        raise RuntimeError(f"the MCP server reported an error, and the write may have taken effect: {text}")


def _sanitize_names(names: Collection[str]) -> dict[str, str]:
    """Map each name to a distinct one that models accept. MCP also allows dots and 128 characters."""
    sanitized_names = {
        name: re.sub(r"[^A-Za-z0-9_-]", "_", name)[:_MAX_TOOL_NAME_LENGTH] or "_" for name in names
    }
    name_counts = Counter(sanitized_names.values())
    for name, sanitized_name in sanitized_names.items():
        if sanitized_name != name and name_counts[sanitized_name] > 1:
            suffix = "_" + hashlib.sha256(name.encode()).hexdigest()[:_NAME_DIGEST_LENGTH]
            sanitized_names[name] = sanitized_name[: _MAX_TOOL_NAME_LENGTH - len(suffix)] + suffix
    return sanitized_names
