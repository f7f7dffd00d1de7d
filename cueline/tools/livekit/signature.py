"""Adapts the schema and argument validation of a LiveKit tool to the `ToolSignature` protocol."""

import copy
import hashlib
import inspect
import typing
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec

from cueline.extras import require_extra
from cueline.tools.signature import InvalidArgumentsError

with require_extra("livekit"):
    import pydantic
    import pydantic_core
    from livekit.agents import llm
    from livekit.agents.llm.tool_context import CONFIRM_DUPLICATE_PARAM
    from livekit.agents.llm.utils import build_legacy_openai_schema, is_context_type, validated_arguments
    from pydantic.fields import FieldInfo

FunctionTool = llm.FunctionTool[Any, Any] | llm.RawFunctionTool[Any, Any]


class LiveKitSignature:
    """The signature of `tool`. Raises `TypeError` if LiveKit would not validate or pass its arguments."""

    def __init__(self, tool: FunctionTool) -> None:
        self._tool = tool
        type_hints = typing.get_type_hints(tool, include_extras=True)
        parameters = inspect.signature(tool).parameters
        _check_parameters(tool, parameters, type_hints)
        self.context_parameter = next(
            (name for name in parameters if is_context_type(type_hints[name], allow_subclasses=True)), None
        )
        if isinstance(tool, llm.RawFunctionTool):
            declaration = copy.deepcopy(tool.info.raw_schema)
        else:
            declaration = build_legacy_openai_schema(tool, internally_tagged=True)
        self.description: str = (declaration.get("description") or "").strip()
        self.schema: dict[str, Any] = {
            "type": "object",
            "properties": {},
            **(declaration["parameters"] or {}),
        }
        # Cueline's `again` argument replaces LiveKit's flag for duplicate tool calls.
        self.schema["properties"].pop(CONFIRM_DUPLICATE_PARAM, None)
        with suppress(KeyError, ValueError):
            self.schema["required"].remove(CONFIRM_DUPLICATE_PARAM)

    def validate(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Return the validated `arguments` in a form that msgspec can encode; see `restore_arguments`.

        Raises:
            InvalidArgumentsError: LiveKit rejects `arguments`, or they include the context parameter.
        """
        try:
            validated = validated_arguments(self._tool, arguments)
        except pydantic.ValidationError as error:
            error_messages = [
                f"Argument `{'.'.join(map(str, detail['loc']))}`: {detail['msg']}."
                for detail in error.errors()
            ]
            raise InvalidArgumentsError("\n".join(error_messages)) from None
        except llm.ToolError as error:
            raise InvalidArgumentsError(error.message) from None
        if self.context_parameter in validated:
            raise InvalidArgumentsError(f"Unknown argument `{self.context_parameter}`.")
        return {
            name: _make_encodable(value)
            for name, value in validated.items()
            if name != CONFIRM_DUPLICATE_PARAM
        }

    def restore_arguments(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Convert the result of `validate` to the keyword arguments that the tool's function takes."""
        if isinstance(self._tool, llm.RawFunctionTool):
            return {"raw_arguments": arguments}
        return {
            name: value.original if isinstance(value, _EncodableDict | _EncodableList) else value
            for name, value in arguments.items()
        }


def _check_parameters(
    tool: FunctionTool, parameters: Mapping[str, inspect.Parameter], type_hints: Mapping[str, Any]
) -> None:
    for name in parameters:
        if name not in type_hints:
            raise TypeError(f"Tool {tool.id}: the parameter `{name}` has no annotation")
    for name, parameter in parameters.items():
        if isinstance(parameter.default, FieldInfo):
            raise TypeError(
                f"Tool {tool.id}: LiveKit ignores a Field given as the default of `{name}`; "
                "write Annotated[T, Field(...)]"
            )
    if isinstance(tool, llm.RawFunctionTool) and "raw_arguments" not in parameters:
        raise TypeError(f"Tool {tool.id}: a tool with a raw schema must take `raw_arguments`")


# These two keep the validated object as `original`, because rebuilding it would run its validators twice.
class _EncodableDict(dict[str, Any]):
    original: object


class _EncodableList(list[Any]):
    original: object


def _make_encodable(value: object) -> object:
    with suppress(TypeError):
        msgspec.to_builtins(value, str_keys=True, order="sorted")
        return value
    builtin_value = msgspec.to_builtins(value, str_keys=True, order="sorted", enc_hook=_encode_custom_value)
    wrapper: _EncodableDict | _EncodableList
    if isinstance(builtin_value, list | tuple):
        wrapper = _EncodableList(builtin_value)
    elif isinstance(builtin_value, dict):
        wrapper = _EncodableDict(builtin_value)
    else:
        wrapper = _EncodableDict(value=builtin_value)
    wrapper.original = value
    return wrapper


def _encode_custom_value(value: object) -> object:
    """Avoid `model_dump`, which may exclude or mask the only field in which two tool calls differ."""
    if isinstance(value, pydantic.BaseModel):
        fields = type(value).model_fields
        unset_names = fields.keys() - value.model_fields_set
        # A generated default, such as an id or a timestamp, would hide every duplicate tool call.
        return {
            name: field_value
            for name, field_value in value
            if not (name in unset_names and fields[name].default_factory and field_value)
        }
    if isinstance(value, pydantic.SecretStr | pydantic.SecretBytes | pydantic.Secret):
        return hashlib.sha256(repr(value.get_secret_value()).encode()).hexdigest()
    return pydantic_core.to_jsonable_python(value, fallback=str)
