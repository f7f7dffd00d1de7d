"""The `@tool` decorator and its options."""

import dataclasses
import inspect
import re
from collections.abc import Callable
from string import Formatter
from types import MethodType
from typing import Any, TypedDict, Unpack, overload

from cueline.providers._livekit.detection import is_livekit_object
from cueline.tools.context import ToolContextBase
from cueline.tools.definition import AGAIN_PARAMETER, Tool
from cueline.tools.signature import Signature, get_parameters

_VALID_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
_MAX_TIMEOUT_S = 10**9  # so that `math.inf` can be rounded


class ToolOptions(TypedDict, total=False):
    """The keyword arguments of `tool`.

    `read_only` and `repeatable` set `Tool.kind`, and `timeout` sets `Tool.timeout_ms`. Every other option
    sets the field of the same name.
    """

    name: str
    """The default is the function's name."""
    description: str
    """The default is the function's docstring."""
    read_only: bool
    """The tool has no side effects, so it may run in a draft."""
    repeatable: bool
    """The tool has side effects, and is meant to run each time that the model calls it."""
    filler: str | None
    """Spoken if the tool is slow and the agent has said nothing else."""
    timeout: float
    """In seconds. The default is 30."""
    after_speech: bool
    """The tool starts only once the speech before the tool call has been played."""
    cancellable: bool
    """The model may stop the tool if the caller asks."""
    sensitive: bool
    """The arguments and the result stay out of the journal, traces, events and logs."""
    confirm: str | Callable[..., str] | None
    """The prompt that the caller must agree to first: a format string, or a function, of the arguments."""


@overload
def tool(function: Callable[..., Any], /, **options: Unpack[ToolOptions]) -> Tool: ...
@overload
def tool(**options: Unpack[ToolOptions]) -> Callable[[Callable[..., Any]], Tool]: ...
def tool(
    function: Callable[..., Any] | None = None, /, **options: Unpack[ToolOptions]
) -> Tool | Callable[[Callable[..., Any]], Tool]:
    """Create a tool from a function, a method or a LiveKit `@function_tool`. By default it is a write.

    If `function` is a `Tool`, return a copy with `options` changed. `ToolOptions` describes the options.

    Raises:
        TypeError: An option is unknown, or `function` has a signature that no model could call.
        ValueError: An option's value is invalid, or conflicts with another.
    """
    if function is None:
        return lambda decorated: tool(decorated, **options)
    base = function if isinstance(function, Tool) else _wrap_function(function, options)
    return _apply_options(base, options)


def _wrap_function(function: Callable[..., Any], options: ToolOptions) -> Tool:
    """Return the tool that `function` is without any options."""
    if is_livekit_object(function):
        from cueline.tools.livekit import LiveKitTool

        adapter = LiveKitTool(function, after_speech=options.get("after_speech", False))
        return Tool(
            name=adapter.name,
            description=adapter.signature.description,
            function=adapter.run,
            signature=adapter.signature,
            cancellable=adapter.is_cancellable,
            needs_instance=adapter.needs_instance,
        )
    if not callable(function):
        raise TypeError(f"a tool must be a function, not {function!r}")
    first_parameter = next(iter(get_parameters(function)), None)
    needs_instance = first_parameter == "self" and inspect.isfunction(function)
    signature = Signature(MethodType(function, object()) if needs_instance else function, ToolContextBase)
    unwrapped = getattr(function, "func", function)  # a `functools.partial` has no name of its own
    return Tool(
        name=getattr(unwrapped, "__name__", ""),
        description=signature.description,
        function=function,
        signature=signature,
        needs_instance=needs_instance,
    )


def _apply_options(base: Tool, options: ToolOptions) -> Tool:
    name = options.get("name", base.name)
    if unknown_names := options.keys() - ToolOptions.__annotations__.keys():
        raise TypeError(f"Tool {name}: there is no option {min(unknown_names)!r}")
    fields: dict[str, Any] = dict(options)
    is_read_only = fields.pop("read_only", base.kind == "read")
    is_repeatable = fields.pop("repeatable", base.kind == "repeatable")
    if is_read_only and is_repeatable:
        raise ValueError(f"Tool {name}: read_only means no effects and repeatable means effects; choose one")
    if is_read_only:
        fields["kind"] = "read"
    else:
        fields["kind"] = "repeatable" if is_repeatable else "write"
    if "timeout" in fields:
        fields["timeout_ms"] = round(min(fields.pop("timeout"), _MAX_TIMEOUT_S) * 1000)
    configured = dataclasses.replace(base, **fields)
    if error_message := _find_option_error(configured):
        raise ValueError(f"Tool {name}: {error_message}")
    return configured


def _find_option_error(configured: Tool) -> str | None:
    if not _VALID_NAME.fullmatch(configured.name):
        return "models accept only names of 1 to 64 ASCII letters, digits, _ and -; pass name=..."
    if configured.timeout_ms <= 0:
        return "timeout must be a positive number of seconds"
    if configured.cancellable and not inspect.iscoroutinefunction(configured.function):
        return "only an async def tool can be cancellable, since a thread cannot be stopped"
    if configured.kind == "write" and AGAIN_PARAMETER in configured.signature.schema["properties"]:
        return f"Cueline adds the parameter {AGAIN_PARAMETER!r} to every write; give yours another name"
    return None if configured.confirm is None else _find_confirm_error(configured)


def _find_confirm_error(configured: Tool) -> str | None:
    confirm = configured.confirm
    schema = configured.signature.schema
    if configured.kind == "read":
        return "a read_only tool changes nothing, so there is nothing to confirm"
    if isinstance(confirm, str) and confirm.strip():
        field_names = (field for _, field, _, _ in Formatter().parse(confirm) if field is not None)
        unknown_names = {re.split(r"[.[]", field)[0] for field in field_names} - schema["properties"].keys()
        if unknown_names and not schema.get("additionalProperties"):
            return f"confirm has {{{min(unknown_names)}}}, which is none of its parameters"
        return None
    if not callable(confirm) or inspect.iscoroutinefunction(confirm):
        return 'confirm must be the words to read back, such as "Book {day} at {time}?", or a plain function'
    available_names = {*schema["properties"], "session"}
    if configured.needs_instance:
        available_names.add("self")
    for name, parameter in get_parameters(confirm).items():
        is_required = parameter.default is parameter.empty and parameter.kind is not parameter.VAR_KEYWORD
        if is_required and name not in available_names:
            return f"confirm takes the tool's arguments, `self` and `session` by name, but not {name!r}"
    return None
