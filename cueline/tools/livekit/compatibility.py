"""Scans a LiveKit tool's source for unsupported features, so that it fails when it is declared."""

import ast
import inspect
import textwrap
from collections.abc import Callable, Iterator
from typing import Any

from cueline.tools.livekit.run_context import ToolRunContext, ToolSession

_SUPPORTED_KEYWORDS = {
    "session.say": {"text", "allow_interruptions"},
    "session.generate_reply": {"instructions"},
    "session.interrupt": set(),
}


def find_unsupported_features(
    function: Callable[..., Any], context_parameter: str | None, *, after_speech: bool, is_agent_method: bool
) -> Iterator[str]:
    """Yield the unsupported features in the source of `function`. Indirect uses are rejected at runtime."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except OSError, TypeError, SyntaxError:
        return
    for node in ast.walk(tree):
        if is_agent_method and _get_attribute_path(node, "self") == "session":
            yield "self.session"
        if isinstance(node, ast.Call):
            yield from _find_unsupported_keywords(node, context_parameter)
        match _get_attribute_path(node, context_parameter).split("."):
            case ["wait_for_playout"] if not after_speech:
                yield "wait_for_playout"
            case [name] if name and not hasattr(ToolRunContext, name):
                yield name
            case ["session", name] if not hasattr(ToolSession, name):
                yield f"session.{name}"


def _find_unsupported_keywords(node: ast.Call, context_parameter: str | None) -> Iterator[str]:
    method_path = _get_attribute_path(node.func, context_parameter)
    if method_path not in _SUPPORTED_KEYWORDS:
        return
    for keyword in node.keywords:
        if keyword.arg and keyword.arg not in _SUPPORTED_KEYWORDS[method_path] and not _is_default(keyword):
            yield f"{method_path}({keyword.arg}=...)"


def _get_attribute_path(node: ast.AST, root_name: str | None) -> str:
    """Return "a.b" if `node` is the expression `<root_name>.a.b`, and "" for any other node."""
    names: list[str] = []
    while isinstance(node, ast.Attribute):
        names.insert(0, node.attr)
        node = node.value
    return ".".join(names) if isinstance(node, ast.Name) and node.id == root_name else ""


def _is_default(keyword: ast.keyword) -> bool:
    return ast.unparse(keyword) == "add_to_chat_ctx=True"
