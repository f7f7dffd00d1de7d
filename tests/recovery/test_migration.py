"""The migration table covers everything that format version 1 stored.

`schema-1.json` lists the structs and trace sources of version 1. `messages-1.jsonl` has one instance of each
message with every field filled. Both were generated from the version 1 release.
"""

import json
import re
from typing import get_args

import msgspec
import pytest

from cueline.actors import ACTOR_CLASSES
from cueline.journal import JournalError
from cueline.journal.format import Row, RowReader
from cueline.messages import migration
from cueline.messages.base import Message
from cueline.messages.journal import JournalEntry
from cueline.messages.migration import migrate_message, migrate_source, migrate_type_name
from cueline.messages.session import Closed
from cueline.runtime.dispatcher import EXTERNAL_SOURCE
from cueline.runtime.serialization import encode_json
from cueline.simulator import parse_scenario
from cueline.trace import TraceError, read_trace
from cueline.trace.encoding import (
    AudioSummary,
    RequestSummary,
    SummarizedRequestMessage,
    decode_message,
    get_recorded_type_names,
    iter_migrated_lines,
)
from cueline.trace.format import (
    READING_SOURCE,
    SESSION_SOURCE,
    TOOLS_SOURCE,
    TRANSPORT_SOURCE,
    AudioSent,
    Header,
    get_message_types,
)
from tests.support.paths import GOLDEN_DIRECTORY

SCHEMA = json.loads((GOLDEN_DIRECTORY / "schema-1.json").read_bytes())
STRUCTS = SCHEMA["structs"]
MESSAGES = {
    message["type"]: message
    for message in map(json.loads, (GOLDEN_DIRECTORY / "messages-1.jsonl").read_bytes().splitlines())
}
TRACE_PATH = GOLDEN_DIRECTORY / "trace-1.jsonl"


def get_current_structs():
    """Return, by name, every struct that a journal or a trace can contain now."""
    root_types = [*get_message_types().values(), Row, Header, AudioSummary, RequestSummary]
    structs = {}
    pending = list(msgspec.inspect.multi_type_info(root_types))
    while pending:
        match pending.pop():
            case msgspec.inspect.StructType(cls=struct, fields=fields) if struct.__name__ not in structs:
                structs[struct.__name__] = struct
                pending += [field.type for field in fields]
            case msgspec.inspect.UnionType(types=member_types):
                pending += member_types
            case msgspec.inspect.CollectionType(item_type=item_type):
                pending.append(item_type)
            case msgspec.inspect.DictType(value_type=value_type):
                pending.append(value_type)
    return structs


CURRENT_STRUCTS = get_current_structs()


def rename_all(type_expression, value):
    """Return `value` with every class and field name in upper case, by following the schema."""
    type_expression = type_expression.removesuffix(" | None")
    if container := re.fullmatch(r"(list|dict)\[(.*)\]", type_expression):
        if container[1] == "list":
            return [rename_all(container[2], item) for item in value]
        return {key: rename_all(container[2], item) for key, item in value.items()}
    type_name = value["type"] if type_expression == "Message" else type_expression
    if type_name not in STRUCTS:
        return value
    field_types = STRUCTS[type_name]
    renamed_fields = {
        name.upper(): rename_all(field_types[name], value[name]) for name in value.keys() - {"type"}
    }
    return renamed_fields | {"type": type_name.upper()} if "type" in value else renamed_fields


def parse_crash_message(message_name):
    scenario = parse_scenario(f'[[crash]]\nactor = "Speculator"\nmessage = "{message_name}"')
    return scenario.crash[0].message


@pytest.mark.parametrize("old_name", STRUCTS)
def test_version_1_class_and_fields_exist_or_have_migration_row(old_name):
    new_name = migrate_type_name(old_name)
    if new_name is None:
        return
    assert new_name in CURRENT_STRUCTS, f"TYPE_NAMES needs a row for {old_name}"
    if old_name in migration.CONVERTERS:
        return
    new_field_names = migration.FIELD_NAMES.get(old_name, {})
    for old_field_name in STRUCTS[old_name]:
        new_field_name = new_field_names.get(old_field_name, old_field_name)
        assert new_field_name in (None, *CURRENT_STRUCTS[new_name].__struct_fields__), (
            f"FIELD_NAMES needs a row for {old_name}.{old_field_name}"
        )


def test_migration_rows_use_only_version_1_names():
    assert {*migration.TYPE_NAMES, *migration.FIELD_NAMES} <= STRUCTS.keys()
    assert migration.CONVERTERS.keys() <= MESSAGES.keys() - migration.FIELD_NAMES.keys()
    assert migration.SOURCE_NAMES.keys() <= set(SCHEMA["sources"])
    for type_name, new_field_names in migration.FIELD_NAMES.items():
        assert new_field_names.keys() <= STRUCTS[type_name].keys()


def test_name_of_renamed_message_is_not_reused():
    """A scenario has no format version, so a reused name in `[[crash]]` would be ambiguous."""
    assert not migration.TYPE_NAMES.keys() & get_message_types().keys()


def test_version_1_journal_entries_are_still_entries():
    entry_names = {entry_type.__name__ for entry_type in get_args(JournalEntry)}
    assert set(map(migrate_type_name, SCHEMA["journal_entries"])) <= entry_names


def test_version_1_sources_exist_or_have_migration_row():
    sources = {
        EXTERNAL_SOURCE,
        READING_SOURCE,
        SESSION_SOURCE,
        TOOLS_SOURCE,
        TRANSPORT_SOURCE,
        *(actor_class.__name__ for actor_class in ACTOR_CLASSES),
    }
    assert set(map(migrate_source, SCHEMA["sources"])) <= sources


@pytest.mark.parametrize("old_name", MESSAGES)
def test_migrated_version_1_message_is_decoded(old_name):
    fields = migrate_message(MESSAGES[old_name])
    if fields is None:
        assert migration.TYPE_NAMES[old_name] is None
        return
    message_types = get_message_types() | {
        SummarizedRequestMessage.__struct_config__.tag: SummarizedRequestMessage
    }
    message = decode_message(fields, message_types[fields["type"]])
    assert isinstance(message, Message)
    assert fields.keys() <= json.loads(encode_json(message)).keys()


def test_renames_reach_every_nested_struct(monkeypatch):
    field_names = {type_name: {name: name.upper() for name in STRUCTS[type_name]} for type_name in STRUCTS}
    monkeypatch.setattr(migration, "TYPE_NAMES", {type_name: type_name.upper() for type_name in STRUCTS})
    monkeypatch.setattr(migration, "FIELD_NAMES", field_names)
    monkeypatch.setattr(migration, "CONVERTERS", {})
    for message in MESSAGES.values():
        assert migrate_message(message) == rename_all("Message", message)


def test_converter_replaces_reshaped_message(monkeypatch):
    monkeypatch.setitem(migration.TYPE_NAMES, "Resumed", Closed.__name__)
    monkeypatch.setitem(migration.CONVERTERS, "Resumed", lambda fields: Closed(fields["after"]))
    assert migrate_message({"type": "Resumed", "after": "idle"}) == {"type": "Closed", "reason": "idle"}
    with pytest.raises(msgspec.ValidationError, match=r"Resumed.*after"):
        migrate_message({"type": "Resumed"})


def test_removed_message_is_skipped_and_line_numbers_are_kept(monkeypatch):
    recording = read_trace(TRACE_PATH)
    all_lines = list(iter_migrated_lines(recording))
    monkeypatch.setitem(migration.TYPE_NAMES, "Sent", None)
    expected = [
        numbered_line
        for numbered_line in all_lines
        if numbered_line.line.message["type"] != AudioSent.__name__
    ]
    assert len(expected) < len(all_lines)
    assert list(iter_migrated_lines(recording)) == expected
    assert AudioSent.__name__ not in get_recorded_type_names(recording)
    assert parse_crash_message("Sent") == "Sent"


def test_trace_sources_and_header_types_are_migrated(monkeypatch):
    monkeypatch.setitem(migration.SOURCE_NAMES, "transport", "sink")
    recording = read_trace(TRACE_PATH)
    lines = [line for _, line in iter_migrated_lines(recording)]
    assert {line.source for line in lines if line.message["type"] == AudioSent.__name__} == {"sink"}
    assert {line.message["type"] for line in lines} - {
        migrate_type_name("TimerSet")
    } <= get_recorded_type_names(recording)


def test_malformed_version_1_trace_line_raises_trace_error(tmp_path):
    path = tmp_path / "trace.jsonl"
    path.write_bytes(TRACE_PATH.read_bytes().replace(b'"type":"Opened"', b'"type":7', 1))
    with pytest.raises(TraceError, match="line 2 is damaged"):
        list(iter_migrated_lines(read_trace(path)))


@pytest.mark.parametrize("entry", [None, [], {}, {"type": []}, {"type": "Opened", "history": [7]}])
def test_malformed_version_1_row_raises_journal_error(entry):
    row = encode_json({"version": 1, "session": "a", "number": 0, "entry": entry})
    with pytest.raises(JournalError, match="damaged at row 1"):
        RowReader("call").read_rows([row])


@pytest.mark.parametrize("old_name", MESSAGES)
def test_scenario_crash_accepts_version_1_message_name(old_name):
    assert parse_crash_message(old_name) == (migrate_type_name(old_name) or old_name)
