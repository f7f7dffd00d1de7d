"""Generates valid and invalid arguments for a tool from its JSON Schema."""

import json
import math
from random import Random
from typing import Any

Schema = dict[str, Any]

_SAMPLE_STRINGS = ("Tuesday", "Friday", "3 pm", "Ana Núñez", "42", "")
_SAMPLE_STRINGS_BY_FORMAT = {
    "date": ("2031-03-04", "2031-03-07"),
    "time": ("09:00:00", "15:30:00"),
    "date-time": ("2031-03-04T09:00:00", "2031-03-07T15:30:00Z"),
    "duration": ("PT60S", "P1D"),
    "uuid": ("0e3c9a52-7b1d-4c55-9a0e-5d2f6b8c1a47", "7f1b6d20-3a94-4e8b-b1c6-92d0e4a5f378"),
    "decimal": ("1.50", "20"),
}
_OPTIONAL_DEPTH_LIMIT = 4
"""From this depth, only required properties and the minimum number of array items are generated."""
_MAX_DEPTH = 8
_MAX_OPTIONAL_ITEMS = 2
_DEFAULT_FLOAT_STEP = 0.25
_UNBOUNDED_RANGE_STEPS = 9


def generate_valid_arguments(rng: Random, schema: Schema) -> dict[str, Any]:
    """Return arguments that satisfy `schema`, except that `pattern` constraints are ignored."""
    arguments: dict[str, Any] = _generate_value(rng, schema, root_schema=schema, depth=0)
    return arguments


def generate_invalid_arguments(rng: Random, schema: Schema) -> str:
    """Return truncated JSON, or JSON with a wrong type or with an unknown or a missing argument."""
    arguments = generate_valid_arguments(rng, schema)
    candidates = [json.dumps(arguments)[:-1], "[]", json.dumps({**arguments, "no_such_argument": 1})]
    for name in arguments:
        candidates.append(json.dumps({**arguments, name: rng.choice([[[]], {"a": None}, -1e300])}))
        candidates.append(json.dumps({key: value for key, value in arguments.items() if key != name}))
    return rng.choice(candidates)


def _generate_value(rng: Random, schema: Schema, root_schema: Schema, depth: int) -> Any:
    if "$ref" in schema:
        definition_name = schema["$ref"].rpartition("/")[2]
        return _generate_value(rng, root_schema.get("$defs", {}).get(definition_name, {}), root_schema, depth)
    if "const" in schema or "enum" in schema:
        return rng.choice(schema.get("enum") or [schema.get("const")])
    if depth > _MAX_DEPTH:
        return None
    if subschemas := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"):
        return _generate_value(rng, rng.choice(subschemas), root_schema, depth + 1)
    json_type = schema.get("type", "string")
    if isinstance(json_type, list):
        json_type = rng.choice(json_type)
    match json_type:
        case "object":
            return _generate_object(rng, schema, root_schema, depth)
        case "array":
            return _generate_array(rng, schema, root_schema, depth)
        case "integer":
            return _generate_number(rng, schema, default_step=1)
        case "number":
            return _generate_number(rng, schema, default_step=_DEFAULT_FLOAT_STEP)
        case "boolean":
            return rng.random() < 0.5
        case "null":
            return None
        case _:
            text = rng.choice(_SAMPLE_STRINGS_BY_FORMAT.get(schema.get("format", ""), _SAMPLE_STRINGS))
            return text.ljust(schema.get("minLength", 0), "a")[: schema.get("maxLength")]


def _generate_object(rng: Random, schema: Schema, root_schema: Schema, depth: int) -> dict[str, Any]:
    properties = schema.get("properties", {})
    included_names = [
        name
        for name in properties
        if name in schema.get("required", ()) or (depth < _OPTIONAL_DEPTH_LIMIT and rng.random() < 0.5)
    ]
    return {name: _generate_value(rng, properties[name], root_schema, depth + 1) for name in included_names}


def _generate_array(rng: Random, schema: Schema, root_schema: Schema, depth: int) -> list[Any]:
    item_count = schema.get("minItems", 0)
    if depth < _OPTIONAL_DEPTH_LIMIT:
        item_count += rng.randint(0, _MAX_OPTIONAL_ITEMS)
    item_count = min(schema.get("maxItems", math.inf), item_count)
    item_schemas = schema.get("prefixItems") or [schema.get("items") or {}] * item_count
    return [_generate_value(rng, item_schema, root_schema, depth + 1) for item_schema in item_schemas]


def _generate_number(rng: Random, schema: Schema, *, default_step: float) -> float:
    """The bounds are converted to multiples of the step."""
    step: float = schema.get("multipleOf", default_step)
    lower_bounds: list[int] = []
    upper_bounds: list[int] = []
    if "minimum" in schema:
        lower_bounds.append(math.ceil(schema["minimum"] / step))
    if "exclusiveMinimum" in schema:
        lower_bounds.append(math.floor(schema["exclusiveMinimum"] / step) + 1)
    if "maximum" in schema:
        upper_bounds.append(math.floor(schema["maximum"] / step))
    if "exclusiveMaximum" in schema:
        upper_bounds.append(math.ceil(schema["exclusiveMaximum"] / step) - 1)
    default_minimum = min((0, *(bound - _UNBOUNDED_RANGE_STEPS for bound in upper_bounds)))
    minimum = max(lower_bounds, default=default_minimum)
    maximum = min(upper_bounds, default=minimum + _UNBOUNDED_RANGE_STEPS)
    return rng.randint(minimum, max(minimum, maximum)) * step
