import pytest

from cueline.mcp.schema import SchemaSignature
from cueline.tools.signature import InvalidArgumentsError

ORDER_SCHEMA = {
    "properties": {
        "item": {"$ref": "#/$defs/Item"},
        "count": {"type": "integer", "default": 1},
        "note": {"type": "string", "default": None},
    },
    "required": ["item"],
    "$defs": {"Item": {"type": "object", "properties": {"size": {"enum": ["small", "large"]}}}},
}


@pytest.mark.parametrize(
    ("arguments", "expected_arguments"),
    [
        ({"item": {}}, {"item": {}, "count": 1}),
        ({"item": {}, "count": None, "note": None}, {"item": {}, "count": 1}),
        ({"item": "{}", "count": "2", "note": 7}, {"item": {}, "count": 2, "note": "7"}),
    ],
)
def test_arguments_are_coerced_and_defaults_filled_in(arguments, expected_arguments):
    assert SchemaSignature("", ORDER_SCHEMA).validate(arguments) == expected_arguments


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ({}, "'item' is a required"),
        ({"item": {"size": "huge"}}, "Argument `item.size`: 'huge' is not one of"),
        ({"item": {}, "cuont": 2}, "Unknown argument `cuont`"),
    ],
)
def test_invalid_arguments_raise_error_for_model(arguments, expected_message):
    with pytest.raises(InvalidArgumentsError, match=expected_message):
        SchemaSignature("", ORDER_SCHEMA).validate(arguments)
