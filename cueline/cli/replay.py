"""Feed a trace's inputs through the real actors, and show the first decision that differs."""

import argparse
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from cueline.trace.format import TraceLine
from cueline.trace.replay import Difference, Replay, replay

_MAX_VALUE_CHARS = 200


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of `cueline replay` to `parser`."""
    parser.add_argument("trace", type=Path, metavar="TRACE")


def run_command(args: argparse.Namespace) -> int:
    """Replay the trace and print the result. Return 1 if a decision differs, otherwise 0."""
    result = replay(args.trace)
    if args.json:
        print(_encode_json(_serialize_result(result)))
    else:
        print("\n".join(_format_result(result)))
    return 1 if result.difference else 0


def _format_result(result: Replay) -> Iterator[str]:
    for crash_entry, replayed_error in result.crashes:
        yield from _format_crash(crash_entry, replayed_error)
    if result.difference:
        yield from _format_difference(result.difference)
        yield f"Before it, {result.decisions} decisions were the same."
    else:
        yield f"No difference: {result.inputs} inputs led to the same {result.decisions} decisions."
    if result.is_cut_short:
        yield "The trace was cut short: it ends before the call did."


def _format_crash(crash_entry: TraceLine, replayed_error: BaseException | None) -> Iterator[str]:
    component_name = crash_entry.message.get("culprit")
    recorded_error = crash_entry.message.get("error")
    subject = f"The crash of {component_name} at {_format_time(crash_entry)}, {recorded_error},"
    if replayed_error is None:
        yield f"{subject} did not come again."
        return
    if _is_same_error_type(crash_entry, replayed_error):
        yield f"{subject} came again:"
    else:
        yield f"{subject} came again as another error:"
    yield _format_traceback(replayed_error).rstrip()


def _format_difference(difference: Difference) -> Iterator[str]:
    recorded = difference.recorded
    replayed = difference.replayed
    yield f"The first difference is at {_format_time(difference.cause)}, line {difference.line}."
    yield f"  cause     {_format_message(difference.cause.message)}"
    yield f"  recorded  {_format_decision(recorded)}"
    yield f"  replayed  {_format_decision(replayed)}"
    if recorded and replayed and recorded.message["type"] == replayed.message["type"]:
        for field_path, recorded_value, replayed_value in difference.fields:
            recorded_json = _encode_json(recorded_value)
            replayed_json = _encode_json(replayed_value)
            yield f"  {field_path} was {recorded_json}, and is now {replayed_json}"
    if difference.error:
        yield _format_traceback(difference.error).rstrip()


def _format_decision(entry: TraceLine | None) -> str:
    return f"{entry.source}: {_format_message(entry.message)}" if entry else "nothing more"


def _format_message(message: dict[str, Any]) -> str:
    fields = (f"{name}={_format_value(value)}" for name, value in message.items() if name != "type")
    return f"{message['type']}({', '.join(fields)})"


def _format_value(value: object) -> str:
    text = _encode_json(value)
    return text if len(text) <= _MAX_VALUE_CHARS else f"{text[:_MAX_VALUE_CHARS]}..."


def _format_time(entry: TraceLine) -> str:
    return f"{entry.at / 1000:.3f} s"


def _format_traceback(error: BaseException) -> str:
    return "".join(traceback.format_exception(error))


def _encode_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def _is_same_error_type(crash_entry: TraceLine, error: BaseException) -> bool:
    """Compare only the class name, since the error's text may contain a memory address."""
    return str(crash_entry.message.get("error")).startswith(f"{type(error).__name__}(")


def _serialize_result(result: Replay) -> dict[str, object]:
    return {
        "inputs": result.inputs,
        "decisions": result.decisions,
        "cut_short": result.is_cut_short,
        "crashes": [_serialize_crash(crash_entry, error) for crash_entry, error in result.crashes],
        "difference": _serialize_difference(result.difference) if result.difference else None,
    }


def _serialize_crash(crash_entry: TraceLine, replayed_error: BaseException | None) -> dict[str, object]:
    return {
        "at": crash_entry.at,
        "culprit": crash_entry.message.get("culprit"),
        "error": crash_entry.message.get("error"),
        "came_again": replayed_error is not None and _is_same_error_type(crash_entry, replayed_error),
        "traceback": None if replayed_error is None else _format_traceback(replayed_error),
    }


def _serialize_difference(difference: Difference) -> dict[str, object]:
    return {
        "at": difference.cause.at,
        "line": difference.line,
        "cause": _serialize_entry(difference.cause),
        "recorded": _serialize_entry(difference.recorded),
        "replayed": _serialize_entry(difference.replayed),
        "traceback": None if difference.error is None else _format_traceback(difference.error),
    }


def _serialize_entry(entry: TraceLine | None) -> dict[str, object] | None:
    if entry is None:
        return None
    return {"at": entry.at, "source": entry.source, "message": entry.message}
