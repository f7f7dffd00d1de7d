"""Minimizes a failing scenario. It operates on the scenario's JSON form, so a new key needs no code here."""

import copy
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import msgspec

from cueline.simulator.scenario import Scenario

_KeyPath = tuple[str | int, ...]

_MAX_ATTEMPTS = 1500
_ROUNDING_STEPS = (1000, 100, 10)
_PROTECTED_KEYS = ("title", "agent", "real_tools")  # without `real_tools`, real writes would run


def shrink_scenario(scenario: Scenario, reproduces_failure: Callable[[Scenario], bool]) -> Scenario:
    """Remove and simplify values in `scenario` while `reproduces_failure` returns true for the result.

    No further pass over the scenario starts after `_MAX_ATTEMPTS` calls of `reproduces_failure`.
    """
    document = msgspec.json.decode(msgspec.json.encode(scenario))
    attempt_count = 0
    has_shrunk = True
    while has_shrunk and attempt_count < _MAX_ATTEMPTS:
        has_shrunk = False
        for path in sorted(_iter_paths(document), key=len):  # the largest subtrees first
            for variant in _iter_variants(document, path):
                try:
                    candidate = msgspec.convert(variant, Scenario)
                except msgspec.ValidationError:
                    continue
                if candidate == scenario or candidate.is_empty:
                    continue
                attempt_count += 1
                if reproduces_failure(candidate):
                    scenario = candidate
                    document = variant
                    has_shrunk = True
                    break
    return scenario


def _iter_paths(value: object, path: _KeyPath = ()) -> Iterator[_KeyPath]:
    """List items are yielded in reverse, so that removing one does not invalidate the remaining paths."""
    children: Iterable[tuple[str | int, object]] = ()
    if isinstance(value, dict):
        children = value.items()
    elif isinstance(value, list):
        children = reversed([*enumerate(value)])
    for key, child in children:
        if path or key not in _PROTECTED_KEYS:
            yield (*path, key)
        if key != "args":
            yield from _iter_paths(child, (*path, key))


def _iter_variants(document: dict[str, Any], path: _KeyPath) -> Iterator[dict[str, Any]]:
    """Yield copies of `document` in which the value at `path` is removed or simplified."""
    try:
        value = _get_value(document, path)
    except LookupError:
        return
    parent_path = path[:-1]
    key = path[-1]
    if key != "at":  # a start time stays explicit
        variant = copy.deepcopy(document)
        del _get_value(variant, parent_path)[key]
        yield variant
    for simpler_value in _list_simpler_values(value):
        variant = copy.deepcopy(document)
        _get_value(variant, parent_path)[key] = simpler_value
        yield variant


def _get_value(node: Any, path: _KeyPath) -> Any:
    for key in path:
        node = node[key]
    return node


def _list_simpler_values(value: object) -> list[object]:
    if isinstance(value, str):
        sentences = re.split(r"(?<=[.?]) ", value)
        return [" ".join(sentences[:-1])] if len(sentences) > 1 else []
    if isinstance(value, int) and not isinstance(value, bool):
        rounded_values = (value // step * step for step in _ROUNDING_STEPS)
        return [number for number in dict.fromkeys(rounded_values) if number != value]
    return []
