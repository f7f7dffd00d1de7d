from __future__ import annotations

import datetime as dt
import enum
import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal, NewType, NotRequired, TypedDict

import annotated_types
import msgspec
import pydantic
import pytest

from cueline.tools.signature import InvalidArgumentsError, Signature

if TYPE_CHECKING:
    from decimal import Decimal


class Context[T]:
    pass


class Room(enum.Enum):
    SMALL = "small"
    LARGE = "large"


@dataclass
class Guest:
    title: Annotated[str, "Such as Dr."]
    age: int = 30


class Address(TypedDict):
    city: str
    floor: NotRequired[int]


class Tree(msgspec.Struct):
    children: list[Tree] = []


class PydanticModel(pydantic.BaseModel):
    size: int


@dataclass
class NestedPydanticField:
    size: int = pydantic.Field(ge=1)


class NestedConstraint(TypedDict):
    sizes: NotRequired[list[Annotated[int, annotated_types.Gt(0)]]]


class Database:
    pass


def build_signature(annotation: Any, *default: Any) -> Signature:
    """Return the signature of a tool with one parameter, `value`."""

    def tool(value): ...

    tool.__annotations__ = {"value": annotation}
    tool.__defaults__ = default
    return Signature(tool, Context)


def book_with_google_docstring(day: str):
    """Book a day.

    Ask first.

    Args:
        day: The day to book.

    Returns:
        A receipt.
    """


def book_with_numpy_docstring(day: str):
    """Book a day.

    Ask first.

    Parameters
    ----------
    day : str
        The day to book.

    Returns
    -------
    str
        A receipt.
    """


def book_with_rest_docstring(day: str):
    """Book a day.

    :param day: The day to book.
    :returns: A receipt.

    Ask first.
    """


@pytest.mark.parametrize(
    "function", [book_with_google_docstring, book_with_numpy_docstring, book_with_rest_docstring]
)
def test_descriptions_are_parsed_from_each_docstring_style(function):
    signature = Signature(function, Context)
    assert signature.description == "Book a day.\n\nAsk first."
    assert signature.schema["properties"]["day"]["description"].startswith("The day to book.")


def test_schema_is_inlined_and_omits_context_parameter():
    async def book(
        context: Context[int],
        guest: Guest,
        seats: Annotated[int, msgspec.Meta(ge=1, description="How many.")],
        *,
        room: Annotated[Room, "Which room."] = Room.SMALL,
    ) -> Decimal: ...

    signature = Signature(book, Context)
    assert signature.context_parameter == "context"
    assert signature.schema == {
        "type": "object",
        "properties": {
            "guest": {
                "type": "object",
                "properties": {
                    "title": {"type": "string", "description": "Such as Dr."},
                    "age": {"type": "integer", "default": 30},
                },
                "required": ["title"],
            },
            "seats": {"type": "integer", "minimum": 1, "description": "How many."},
            "room": {
                "type": "string",
                "enum": ["large", "small"],
                "description": "Which room.",
                "default": "small",
            },
        },
        "required": ["guest", "seats"],
        "additionalProperties": False,
    }


@pytest.mark.parametrize("annotation", [Context, Context[int], Context[int] | None, "Context | None"])
def test_context_parameter_is_recognized_in_each_annotation_form(annotation):
    signature = build_signature(annotation)
    assert signature.context_parameter == "value"
    assert signature.schema["properties"] == {}


def test_only_recursive_types_keep_a_reference():
    schema = build_signature(Tree).schema
    assert schema["properties"]["value"] == schema["$defs"]["Tree"]
    assert schema["$defs"]["Tree"]["properties"]["children"]["items"] == {"$ref": "#/$defs/Tree"}


@pytest.mark.parametrize(
    ("annotation", "json_value", "expected_value"),
    [
        (int, "2", 2),
        (bool, "true", True),
        (str, 5551234, "5551234"),
        (str | None, "null", "null"),
        (int | None, None, None),
        (int | msgspec.UnsetType, 1, 1),
        (Literal["a", "b"], "a", "a"),
        (Room, "large", Room.LARGE),
        (dt.date, "2027-01-04", dt.date(2027, 1, 4)),
        (dt.time, "14:30", dt.time(14, 30)),
        (dt.datetime | None, "2027-01-04 14:30", dt.datetime(2027, 1, 4, 14, 30)),
        (list[int], '[1, "2"]', [1, 2]),
        (tuple[int, ...], [1], (1,)),
        (dict[int, Any], {"1": [2]}, {1: [2]}),
        (list[Guest], [{"title": "Dr."}], [Guest("Dr.")]),
        (Address, {"city": "Oslo", "floor": "2"}, {"city": "Oslo", "floor": 2}),
        (Tree, {"children": [{}]}, Tree([Tree()])),
    ],
)
def test_arguments_are_converted_to_annotated_types(annotation, json_value, expected_value):
    assert build_signature(annotation).validate({"value": json_value}) == {"value": expected_value}


@pytest.mark.parametrize(
    ("annotation", "arguments", "expected_message"),
    [
        (int, {}, "`value`: Missing.*integer"),
        (int, {"value": 2.5}, "`value`: Expected `int`"),
        (int, {"value": None}, "`value`: Expected `int`"),
        (int, {"valeu": 1}, "Unknown argument `valeu`. The arguments are: value.\n.*Missing"),
        (int, [1], "JSON object"),
        (float, {"value": "nan"}, "finite"),
        (Annotated[int, msgspec.Meta(ge=1)], {"value": 0}, ">= 1"),
        (Room, {"value": "huge"}, "large.*small"),
        (dt.datetime, {"value": "1400"}, "YYYY-MM-DD"),
        (list[Guest], {"value": [{"title": "", "age": "old"}]}, r"value\[0\].age"),
        (Guest, {"value": {"title": "", "aeg": 3}}, "Unknown field `aeg`"),
    ],
)
def test_validation_errors_name_argument_and_expected_value(annotation, arguments, expected_message):
    with pytest.raises(InvalidArgumentsError, match=expected_message):
        build_signature(annotation).validate(arguments)


def test_defaults_are_filled_in_and_never_shared():
    signature = build_signature(list[str], ["a"])
    signature.validate({})["value"].append("b")
    assert signature.validate({}) == signature.validate({"value": None}) == {"value": ["a"]}
    assert build_signature(int | None, 3).validate({"value": None}) == {"value": None}


def test_parameter_names_are_not_restricted():
    def tool(self: int, type: int, _x: int, title: int): ...

    arguments = {"self": 1, "type": 2, "_x": 3, "title": 4}
    signature = Signature(tool, Context)
    assert signature.validate(arguments) == arguments
    assert list(signature.schema["properties"]) == list(arguments)


def wrap_function(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


class Clinic:
    @wrap_function
    def book(self, room: Room):
        """Book."""

    def __call__(self, room: Room):
        """Book."""


def book_with_database(database: Database, room: Room, key: Decimal, **extras):
    """Book."""


@pytest.mark.parametrize(
    "function", [Clinic().book, Clinic(), functools.partial(book_with_database, Database(), key=1)]
)
def test_wrapped_functions_expose_only_unbound_parameters(function):
    signature = Signature(function, Context)
    assert signature.description == "Book."
    assert list(signature.schema["properties"]) == ["room"]
    assert signature.validate({"room": "small"}) == {"room": Room.SMALL}


def test_kwargs_accept_extra_arguments_but_not_bound_ones():
    signature = Signature(functools.partial(book_with_database, Database(), key=1), Context)
    assert signature.validate({"room": "small", "note": "2"}) == {"room": Room.SMALL, "note": "2"}
    for name in ("database", "key"):
        with pytest.raises(InvalidArgumentsError, match=f"Unknown argument `{name}`"):
            signature.validate({"room": "small", name: 2})


@pytest.mark.parametrize(
    ("annotation", "default", "expected_hint"),
    [
        (int, [pydantic.Field(ge=1)], "pydantic.FieldInfo.*msgspec.Meta"),
        (int, [msgspec.field(default=1)], "plain default"),
        (Annotated[int, pydantic.Field(ge=1)], [], "pydantic.FieldInfo.*msgspec.Meta"),
        (list[pydantic.PositiveInt] | None, [], "annotated_types.Gt.*msgspec.Meta"),
        (NewType("Size", pydantic.PositiveInt), [], "annotated_types.Gt"),
        (NestedPydanticField, [], "NestedPydanticField.size.*msgspec.Meta"),
        (NestedConstraint, [], "NestedConstraint.sizes.*msgspec.Meta"),
        (dict[str, PydanticModel], [], "pydantic model.*dataclass"),
        (list[Database], [], "Database can't be built.*dataclass"),
        (Guest | Address, [], "simplify"),
        ("Decimal", [], "Decimal.*module level"),
    ],
)
def test_ignored_constraints_and_undecodable_types_are_rejected(annotation, default, expected_hint):
    with pytest.raises(TypeError, match=f"tool, parameter `value`.*{expected_hint}"):
        build_signature(annotation, *default)


def take_unannotated(day): ...
def take_variadic(*days: str): ...
def take_positional_only(day: str, /): ...
def take_two_contexts(first_context: Context, second_context: Context): ...
def yield_sync():
    yield


async def yield_async():
    yield


@pytest.mark.parametrize(
    ("function", "expected_hint"),
    [
        (take_unannotated, "`day: str`"),
        (take_variadic, "take a list"),
        (take_positional_only, "remove the `/`"),
        (take_two_contexts, "remove one"),
        (yield_sync, "return its result"),
        (yield_async, "return its result"),
    ],
)
def test_functions_that_a_model_cannot_call_are_rejected(function, expected_hint):
    with pytest.raises(TypeError, match=f"{function.__name__}.*{expected_hint}"):
        Signature(function, Context)
