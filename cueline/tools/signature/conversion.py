"""Converts a model's JSON arguments to the types of a tool's parameters."""

import copy
import math
import re
from collections.abc import Hashable
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import inspect as msgspec_inspect

from cueline.tools.signature.annotations import RECORD_TYPES, ToolParameter, unwrap_type

_TIME_WITHOUT_SECONDS = re.compile(r"^((?:[\d-]{10}[T ])?\d\d:\d\d)(?=$|[Z+-])")
_CONTAINER_TYPES = (*RECORD_TYPES, msgspec_inspect.CollectionType, msgspec_inspect.DictType)


def convert_argument(value: Any, parameter: ToolParameter) -> Any:
    """Return `value` as the type of `parameter`, or the default if `value` is `msgspec.UNSET`.

    Raises:
        msgspec.ValidationError: `value` is invalid, or is missing for a required parameter.
    """
    if value is not msgspec.UNSET:
        try:
            coerced_value = _coerce_value(value, parameter.type_info, path="$")
            return msgspec.convert(coerced_value, parameter.annotation, strict=False)
        except msgspec.ValidationError:
            if value is not None or parameter.is_required:  # Models send null to omit an argument.
                raise
    if parameter.is_required:
        raise msgspec.ValidationError("Missing, but required")
    return parameter.default if isinstance(parameter.default, Hashable) else copy.deepcopy(parameter.default)


def _coerce_value(value: Any, type_info: msgspec_inspect.Type, path: str) -> Any:
    """Apply safe coercions that msgspec's lax mode lacks, and reject unsafe ones that it would apply."""
    type_info = unwrap_type(type_info)
    if isinstance(value, str) and isinstance(type_info, _CONTAINER_TYPES):
        with suppress(msgspec.DecodeError):  # The string may contain JSON.
            value = msgspec.json.decode(value)
    match type_info, value:
        case msgspec_inspect.StrType(), int() if not isinstance(value, bool):
            return str(value)
        case msgspec_inspect.DateTimeType(), _ if _parse_number(value) is not None:
            # msgspec would read a time such as 1400 as a Unix timestamp.
            raise msgspec.ValidationError(f"Expected YYYY-MM-DDTHH:MM:SS, got a number - at `{path}`")
        case msgspec_inspect.DateTimeType() | msgspec_inspect.TimeType(), str():
            return _TIME_WITHOUT_SECONDS.sub(r"\1:00", value)
        case msgspec_inspect.FloatType() | msgspec_inspect.DecimalType(), str():
            number = _parse_number(value)
            if number is not None and not math.isfinite(number):
                raise msgspec.ValidationError(f"Expected a finite number - at `{path}`")
        case msgspec_inspect.CollectionType(item_type=item_type), list():
            return [_coerce_value(item, item_type, f"{path}[{index}]") for index, item in enumerate(value)]
        case msgspec_inspect.DictType(value_type=item_type), dict():
            return {key: _coerce_value(item, item_type, f"{path}.{key}") for key, item in value.items()}
    if isinstance(type_info, RECORD_TYPES) and isinstance(value, dict):
        field_types = {field.encode_name: field.type for field in type_info.fields}
        if isinstance(type_info, msgspec_inspect.StructType) and type_info.tag_field:
            field_types[type_info.tag_field] = msgspec_inspect.AnyType()
        if unknown_names := value.keys() - field_types.keys():
            raise msgspec.ValidationError(f"Unknown field `{min(unknown_names)}` - at `{path}`")
        return {key: _coerce_value(item, field_types[key], f"{path}.{key}") for key, item in value.items()}
    return value


def _parse_number(value: Any) -> float | None:
    try:
        return float(value)
    except TypeError, ValueError:
        return None
