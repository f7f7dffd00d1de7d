"""The conversion of an MCP server's tools to Cueline tools."""

import re
import socket
import subprocess
import sys

import pytest

from cueline import Agent, ToolError, events
from cueline.mcp import MCPTools
from cueline.tools.signature import InvalidArgumentsError
from tests.mcp.support import invoke_on_new_loop, load_tools, serve_tool_pages
from tests.support import scenarios


@pytest.mark.parametrize(
    ("day", "options", "expected_states", "expected_days"),
    [
        ("crash", {"refused": lambda text: "is full" in text}, ["unknown"], ["crash"]),
        ("Sunday", {}, ["unknown"], []),
        ("Sunday", {"refused": lambda text: "is full" in text}, ["failed"], []),
        ("slow", {"options": {"book": {"timeout": 0.2}}}, ["unknown", "done"], ["slow"]),
    ],
)
def test_write_error_is_unknown_unless_refused_callback_matches(
    clinic, day, options, expected_states, expected_days
):
    async def create_agent():
        return Agent(tools=await MCPTools(clinic.create_client, **options).load())

    booking_rule = {"if_caller": "book", "call": [{"tool": "book", "args": {"day": day}}]}
    model_rules = [{"if_outcome": "book", "say": "Noted."}, booking_rule]
    result = scenarios.run_scenario(
        scenarios.build_utterance(500, "Book me."), agent=create_agent, model=model_rules
    )
    states = [event.record.state for event in scenarios.filter_events(result, events.CallChanged)]
    assert [state for state in states if state not in ("queued", "running")] == expected_states
    assert clinic.get_logged_values("day") == expected_days


def test_read_only_hint_requires_trusted_server(clinic):
    assert {tool.kind for tool in load_tools(MCPTools(clinic.create_client)).values()} == {"write"}
    options = {
        "get_pid": {"read_only": False},
        "remind": {"repeatable": True, "filler": "Wait.", "name": "nudge"},
    }
    tools = load_tools(MCPTools(clinic.create_client, trusted=True, options=options))
    kinds_by_name = {name: tool.kind for name, tool in tools.items()}
    assert kinds_by_name == {"slots_list": "read", "get_pid": "write", "book": "write", "nudge": "repeatable"}
    assert (tools["nudge"].filler, tools["book"].description) == ("Wait.", "Book a visit.")
    with pytest.raises(ToolError, match="we are closed"):
        invoke_on_new_loop(tools["slots_list"], day="Sunday")


def test_parameter_named_again_is_aliased(clinic):
    remind = load_tools(MCPTools(clinic.create_client))["remind"]
    assert remind.spec.parameters["required"] == ["again_"]
    assert invoke_on_new_loop(remind, again_=False, again=True) == "again=False"
    with pytest.raises(InvalidArgumentsError, match="'again_' is a required"):
        invoke_on_new_loop(remind, again=True)
    with pytest.raises(InvalidArgumentsError, match="Argument `on`"):
        invoke_on_new_loop(remind, again_=True, on="Tuesday")


def test_all_pages_are_listed_and_names_are_valid_and_distinct():
    names = ["a.b", "a_b", "a/b", "x" * 70 + "1", "x" * 70 + "2"]
    tools = load_tools(MCPTools(serve_tool_pages(*({name: {}} for name in names))))
    assert [invoke_on_new_loop(tool) for tool in tools.values()] == names
    assert all(re.fullmatch(r"\w{1,64}", name) for name in tools)
    assert invoke_on_new_loop(tools["a_b"]) == "a_b"


def test_tool_with_invalid_schema_is_skipped_and_no_reference_is_fetched(log):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        remote_schema = {
            "properties": {"a": {"$ref": f"http://127.0.0.1:{listener.getsockname()[1]}/a.json"}}
        }
        server = serve_tool_pages(
            {"good": {}, "remote": remote_schema, "invalid": {"properties": {"a": {"type": "text"}}}}
        )
        assert list(load_tools(MCPTools(server))) == ["good"]
        assert sum("is skipped" in line for line in log) == 2
        with pytest.raises(ValueError, match=r"MCP tool remote: .* outside itself"):
            load_tools(MCPTools(server, only=["remote"]))
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize(
    ("server", "options", "error_class", "expected_message"),
    [
        (None, {"only": ["cancel"]}, ValueError, "no tool 'cancel'. It has: book"),
        (None, {"only": "book"}, TypeError, "not one string"),
        (None, {"options": {"bok": {}}}, ValueError, "no tool 'bok'"),
        (None, {"options": {"book": {"filer": "Wait."}}}, TypeError, "no option 'filer'"),
        (None, {"options": {"book": {"cancellable": True}}}, ValueError, "requires a read-only tool"),
        ("ws://127.0.0.1/mcp", {}, ValueError, "an http:// or https:// URL"),
        ("", {}, ValueError, "a command"),
        ("/no/such/program", {}, ConnectionError, "No such file"),
    ],
)
def test_invalid_configuration_raises_descriptive_error(server, options, error_class, expected_message):
    with pytest.raises(error_class, match=expected_message):
        load_tools(MCPTools(serve_tool_pages({"book": {}}) if server is None else server, **options))


def test_importing_cueline_does_not_import_mcp():
    code = "import sys, cueline, cueline.cli; sys.exit(bool({'mcp', 'jsonschema'} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
