"""Which events and fields reach a browser."""

import asyncio
import os

import pytest

from cueline import ToolCall, events
from cueline.messages.tools import ToolCallRecord
from cueline.server import CallServer
from tests.support import echo_agent
from tests.support.call_server import (
    BROWSER_TOKEN,
    serve_app,
    serve_echo_agent,
    start_serve_command,
)
from tests.support.socket_clients import TWILIO_AUTH_TOKEN, FakeBrowser

TOOL_CALL_RECORD = ToolCallRecord(
    ToolCall("tool_name", '{"a": "tool_argument"}', id="c1"),
    "done",
    output="tool_output",
    verbatim_text="secret words",
    reply_instructions="secret instructions",
)
PRIVATE_EVENTS = [
    events.CallChanged(TOOL_CALL_RECORD, 1),
    events.AgentChanged("agent_name"),
    events.ErrorOccurred("llm", "secret key"),
    events.LoopBlocked("secret function", 100),
    events.InputDiscarded("secret echo", "echo"),
    events.DraftDropped("stale", 1, 10, "secret draft"),
]
ERROR_MESSAGE = {"type": "ErrorOccurred", "source": "llm"}


def receive_messages(session_events, **options):
    """Pass `session_events` to the transport in one burst, and return the browser's messages."""

    async def handle_call(transport, call):
        for event in session_events:
            transport.show(event)
        await transport.hang_up()

    async def main():
        async with serve_app(CallServer(handle_call, **options)) as address:
            browser = await FakeBrowser.connect(address)
            assert await browser.wait_closed() == (1000, "")
        return browser.messages

    return asyncio.run(main())


def test_default_sends_only_the_source_of_an_error():
    assert receive_messages(PRIVATE_EVENTS) == [ERROR_MESSAGE]


def test_show_tools_adds_only_tool_calls_and_handoffs():
    tool_fields = {"id": "c1", "name": "tool_name", "arguments": TOOL_CALL_RECORD.call.arguments}
    assert receive_messages(PRIVATE_EVENTS, show_tools=True) == [
        {"type": "CallChanged", **tool_fields, "state": "done", "output": "tool_output"},
        {"type": "AgentChanged", "name": "agent_name"},
        ERROR_MESSAGE,
    ]


def test_show_tools_rejects_a_truthy_string():
    with pytest.raises(TypeError, match="show_tools must be True or False"):
        CallServer(print, show_tools="false")


@pytest.mark.parametrize(
    ("event_count", "text"),
    [(1, "x" * 2_000_000), (300, "x" * 9000), (1, "\ud83d")],
    ids=["large", "burst", "surrogate"],
)
def test_tool_text_does_not_end_the_call(event_count, text):
    event = events.CallChanged(ToolCallRecord(ToolCall("lookup", text), "done", output=text), 1)
    messages = receive_messages([event] * event_count, show_tools=True)
    assert [message["state"] for message in messages] == ["done"] * event_count


@pytest.mark.parametrize("header", ["Via", "X-Forwarded-Proto", "CF-Connecting-IP", "Tailscale-User-Login"])
def test_proxied_connection_is_not_local(header):
    async def main():
        async with serve_echo_agent() as (address, _):
            browser = await FakeBrowser.connect(address, additional_headers={header: "proxy"})
            return await browser.wait_closed()

    assert "only from its own machine" in asyncio.run(main())[1]


@pytest.mark.parametrize(
    ("arguments", "variables", "expects_tools"),
    [
        ([], {}, True),
        (["--hide-tools"], {}, False),
        ([], {"CUELINE_TOKEN": BROWSER_TOKEN}, False),
        ([], {"TWILIO_AUTH_TOKEN": TWILIO_AUTH_TOKEN}, False),
        (["--origin", "https://shop.example"], {}, False),
        (["--public-url", "https://calls.example"], {}, False),
        (["--show-tools"], {"CUELINE_TOKEN": BROWSER_TOKEN}, True),
    ],
)
def test_serve_command_shows_tools_only_without_remote_callers(arguments, variables, expects_tools):
    async def get_message_types(address, token):
        browser = await FakeBrowser.connect(address, start_fields={"token": token})
        await browser.send_text("hello")
        await browser.wait_for_message("SpeechEnded", kind="reply", heard="hello")
        browser.abort_connection()
        return {message["type"] for message in browser.messages}

    environment = os.environ | {"CUELINE_TOKEN": "", "TWILIO_AUTH_TOKEN": ""} | variables
    with start_serve_command(echo_agent.__file__, *arguments, env=environment) as server:
        token = variables.get("CUELINE_TOKEN", server.url_token)
        assert ("CallChanged" in asyncio.run(get_message_types(server.address, token))) == expects_tools
        if "CUELINE_TOKEN" not in variables:
            for other_token in ("", BROWSER_TOKEN):
                assert "CallChanged" not in asyncio.run(get_message_types(server.address, other_token))
