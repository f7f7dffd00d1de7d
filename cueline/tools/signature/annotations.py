"""Resolves the annotations of a tool's parameters, and rejects those that msgspec would not enforce."""

import dataclasses
import inspect
import types
import typing
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import msgspec
from msgspec import inspect as msgspec_inspect

RECORD_TYPES = (msgspec_inspect.StructType, msgspec_inspect.DataclassType, msgspec_inspect.TypedDictType)

FieldDescriptions = dict[tuple[str, str], str]
"""The descriptions of record fields, by class name and field name."""

_META_HINT = "write Annotated[T, msgspec.Meta(...)] and a plain default instead"
_SUPPORTED_TYPES_HINT = "use a dataclass, TypedDict or msgspec.Struct, or a plain type such as str"


class ToolParameter(msgspec.Struct, frozen=True, kw_only=True):
    """A parameter whose argument the model supplies."""

    annotation: Any
    type_info: msgspec_inspect.Type
    default: Any
    description: str | None

    @property
    def is_required(self) -> bool:
        """Whether the parameter has no default."""
        return self.default is inspect.Parameter.empty


@contextmanager
def add_error_context(location: str) -> Iterator[None]:
    """Raise any error about an annotation as a `TypeError` whose message starts with `location`."""
    try:
        yield
    except TypeError as error:
        raise TypeError(f"{location}: {error}") from None
    except (NameError, AttributeError, SyntaxError) as error:
        raise TypeError(
            f"{location}: can't resolve the annotation ({error}); "
            "define or import the type at module level, outside `if TYPE_CHECKING`"
        ) from None


def resolve_annotation(parameter: inspect.Parameter, function: Any) -> Any:
    """Evaluate the annotation of `parameter` in the globals of `function`.

    Raises:
        TypeError: The parameter has no annotation, or cannot be passed by keyword.
    """
    if parameter.kind is parameter.VAR_POSITIONAL:
        raise TypeError("a model passes arguments by name, so *args gets none; take a list instead")
    if parameter.kind is parameter.POSITIONAL_ONLY:
        raise TypeError("a model passes arguments by name, so it can't be positional-only; remove the `/`")
    if parameter.annotation is parameter.empty:
        raise TypeError(f"it has no annotation; add one, such as `{parameter.name}: str`")
    # Only this annotation is evaluated, because the return type may be imported only for type checking.
    namespace = types.SimpleNamespace(__annotations__={parameter.name: parameter.annotation})
    type_hints = typing.get_type_hints(
        namespace, globalns=getattr(function, "__globals__", {}), localns={}, include_extras=True
    )
    return type_hints[parameter.name]


def is_context_annotation(annotation: Any, context_type: type) -> bool:
    """Return whether `annotation` is a `context_type` class, possibly optional, generic or aliased."""
    origin = get_origin(annotation)
    if origin is Annotated:
        return is_context_annotation(annotation.__origin__, context_type)
    if origin is Union:
        members = [member for member in get_args(annotation) if member is not types.NoneType]
        return all(is_context_annotation(member, context_type) for member in members)
    if hasattr(annotation, "__value__"):  # a `type` alias
        return is_context_annotation(annotation.__value__, context_type)
    annotated_class = origin or annotation
    return isinstance(annotated_class, type) and issubclass(annotated_class, context_type)


def parse_parameter(
    annotation: Any, *, default: Any, docstring_description: str | None, field_descriptions: FieldDescriptions
) -> ToolParameter:
    """Check a parameter, and add the descriptions of its nested fields to `field_descriptions`.

    Raises:
        TypeError: msgspec cannot decode `annotation`, or would ignore a constraint in it or in `default`.
    """
    _check_default(default)
    _check_annotation(annotation, field_descriptions, visited=[])
    try:
        msgspec.json.Decoder(annotation)
        msgspec.json.schema(annotation)
    except TypeError as error:
        raise TypeError(f"msgspec can't decode this type; simplify it. {error}") from None
    return ToolParameter(
        annotation=annotation,
        type_info=msgspec_inspect.type_info(annotation),
        default=default,
        description=_get_description(annotation) or docstring_description,
    )


def unwrap_type(type_info: msgspec_inspect.Type) -> msgspec_inspect.Type:
    """Return the type inside any `Annotated` and `Optional`."""
    if isinstance(type_info, msgspec_inspect.Metadata):
        return unwrap_type(type_info.type)
    if isinstance(type_info, msgspec_inspect.UnionType):
        members = [member for member in type_info.types if not isinstance(member, msgspec_inspect.NoneType)]
        if len(members) == 1:
            return unwrap_type(members[0])
    return type_info


def _get_description(annotation: Any) -> str | None:
    """Return the string in `Annotated[T, "..."]`, which may be wrapped in `Optional` or `NotRequired`."""
    if get_origin(annotation) in (Union, typing.Required, typing.NotRequired):
        return next(filter(None, map(_get_description, get_args(annotation))), None)
    for metadata in getattr(annotation, "__metadata__", ()):
        if isinstance(metadata, str):
            return metadata
    return None


def _check_default(default: object) -> None:
    is_field_specifier = isinstance(default, dataclasses.Field | msgspec.Meta | type(msgspec.field()))
    is_pydantic_field = any(base.__name__ == "FieldInfo" for base in type(default).__mro__)
    if is_field_specifier or is_pydantic_field:
        raise TypeError(
            f"its default, a {_format_type_name(default)}, would be used as a value; {_META_HINT}"
        )


def _check_annotation(annotation: Any, field_descriptions: FieldDescriptions, visited: list[Any]) -> None:
    origin = get_origin(annotation)
    if origin is Literal or any(annotation is visited_annotation for visited_annotation in visited):
        return
    visited.append(annotation)
    if origin is Annotated:
        for metadata in annotation.__metadata__:
            if not isinstance(metadata, str | msgspec.Meta):
                raise TypeError(f"{_format_type_name(metadata)} in Annotated would be ignored; {_META_HINT}")
        _check_annotation(annotation.__origin__, field_descriptions, visited)
        return
    base_type = origin or annotation
    if not isinstance(base_type, type):  # a NewType, a `type` alias or a TypeVar
        for attribute in ("__supertype__", "__value__", "__bound__"):
            _check_annotation(getattr(annotation, attribute, None), field_descriptions, visited)
    elif base_type not in (types.UnionType, msgspec.UnsetType):
        _check_class(base_type, field_descriptions, visited)
    for type_argument in get_args(annotation):
        _check_annotation(type_argument, field_descriptions, visited)


def _check_class(cls: type, field_descriptions: FieldDescriptions, visited: list[Any]) -> None:
    if hasattr(cls, "__pydantic_validator__"):
        raise TypeError(
            f"{cls.__name__} is a pydantic model, whose checks would not run; {_SUPPORTED_TYPES_HINT}"
        )
    type_info = msgspec_inspect.type_info(cls)
    if isinstance(type_info, msgspec_inspect.CustomType):
        raise TypeError(f"{cls.__name__} can't be built from JSON; {_SUPPORTED_TYPES_HINT}")
    if isinstance(type_info, (*RECORD_TYPES, msgspec_inspect.NamedTupleType)):
        type_hints = typing.get_type_hints(cls, include_extras=True)
        for field in type_info.fields:
            with add_error_context(f"field `{cls.__name__}.{field.name}`"):
                _check_default(field.default)
                _check_annotation(type_hints[field.name], field_descriptions, visited)
            if description := _get_description(type_hints[field.name]):
                field_descriptions[cls.__name__, field.encode_name] = description


def _format_type_name(value: object) -> str:
    package_name, _, _ = type(value).__module__.partition(".")
    return f"{package_name}.{type(value).__name__}"
