"""Requests from simulated sessions, sent to fake servers that enforce each vendor's rules."""

import asyncio
import functools
import json
from pathlib import Path

import pytest

from cueline import Settings
from cueline.messages.chat import ChatMessage, Request, ToolCall, ToolSpec
from cueline.providers.failover.llm import FallbackLLM
from cueline.providers.openai_chat import OpenAIChat
from cueline.providers.openai_errors import ServiceError
from cueline.simulator import simulate
from tests.providers.openai import vendor_rules
from tests.providers.openai.fake_server import (
    DISCONNECT,
    DONE,
    GREETING_EVENTS,
    build_chunk,
    collect_output,
    serve_chat,
)
from tests.support import scenarios

VALIDATORS = {
    "openai": vendor_rules.validate_openai,
    "strict": vendor_rules.validate_anthropic,
    "gemini": vendor_rules.validate_gemini,
}
SIGNED_EXTRA = {"google": {"thought_signature": vendor_rules.SIGNATURE}}
DAY_SCHEMA = {"type": "object", "properties": {"day": {"type": "string"}}, "additionalProperties": False}
TOOLS = (
    ToolSpec("book", "Book.", DAY_SCHEMA),
    ToolSpec("look", "Look.", {"type": "object", "properties": {}}),
)

system_message = functools.partial(ChatMessage, "system")
user_message = functools.partial(ChatMessage, "user")
assistant_message = functools.partial(ChatMessage, "assistant")
parametrize_dialect = pytest.mark.parametrize("dialect", VALIDATORS)


def build_tool_batch(*tool_calls):
    """Return an assistant message with `tool_calls`, followed by a result for each."""
    results = [
        ChatMessage("tool", f"Did {tool_call.name}.", call_id=tool_call.id) for tool_call in tool_calls
    ]
    return assistant_message(calls=tool_calls), *results


SINGLE_TOOL_BATCH = build_tool_batch(ToolCall("book", id="a"))
TWO_TOOL_BATCH = build_tool_batch(
    ToolCall("book", id="functions.book:0"), ToolCall("look", id="functions.look:1")
)
EDGE_CASE_REQUESTS = [
    Request((system_message("Be brief."),)),
    Request((system_message("Be brief."), system_message("Greet the caller."))),
    Request(
        (
            system_message("Be brief."),
            system_message("She is a member."),
            assistant_message("Hello."),
            user_message("Hi"),
        )
    ),
    Request((*SINGLE_TOOL_BATCH, system_message("Tell them.")), TOOLS),
    Request((user_message("Hi"), assistant_message("Hello."))),
    Request(
        (
            user_message("Hi"),
            user_message(" "),
            assistant_message(""),
            user_message("Hello?"),
            assistant_message("Yes."),
            *SINGLE_TOOL_BATCH,
        ),
        TOOLS,
    ),
    Request(
        (user_message("Book"), SINGLE_TOOL_BATCH[0], ChatMessage("tool", "", call_id="a")),
        TOOLS,
        may_call=False,
    ),
    Request((user_message("Book"), *SINGLE_TOOL_BATCH, user_message("Again"), *SINGLE_TOOL_BATCH)),
    Request((user_message("Both"), TWO_TOOL_BATCH[0], TWO_TOOL_BATCH[2], TWO_TOOL_BATCH[1]), TOOLS),
    Request(
        (user_message("Book"), *build_tool_batch(ToolCall("book it!", '{"day', "a", '{"xai":{"id":1}}'))),
        TOOLS,
    ),
]


@functools.cache
def collect_scenario_requests():
    results = [simulate(path) for path in sorted((Path(__file__).parents[2] / "scenarios").glob("*.toml"))]
    script = {"model": [scenarios.REPORT_BOOKING_RULE, scenarios.CALL_BOOK_RULE], "tools": {"book": {}}}
    results.append(
        scenarios.run_scenario(
            scenarios.build_utterance(3000, "Please book Tuesday."), greeting="Hello.", **script
        )
    )
    return [record.request for result in results for record in result.requests]


def send_requests(dialect, *requests, validator=None):
    """Send each request in `dialect` to a validating server, and return the request bodies."""

    async def run_test():
        async with serve_chat(*GREETING_EVENTS, validator=validator or VALIDATORS[dialect]) as server:
            llm = OpenAIChat("small", server.url, dialect=dialect, keep_alive=True)
            for request in requests:
                assert "".join(await collect_output(llm, request)) == "Hi there."
            return server.request_bodies

    return asyncio.run(run_test())


@parametrize_dialect
def test_every_request_is_valid_and_keeps_its_content(dialect):
    requests = [*collect_scenario_requests(), *EDGE_CASE_REQUESTS]
    for request, body in zip(requests, send_requests(dialect, *requests), strict=True):
        text = "\n".join(message.get("content", "") for message in body["messages"])
        assert all(message.content.strip() in text for message in request.messages)
        batch_sizes = [len(message["tool_calls"]) for message in body["messages"] if "tool_calls" in message]
        assert batch_sizes == [len(message.calls) for message in request.messages if message.calls]
        if request.tools:
            assert (body.get("tool_choice") == "none") == (not request.may_call)


@pytest.mark.parametrize("dialect", ["strict", "gemini"])
def test_scenario_requests_are_rejected_without_dialect_conversion(dialect):
    bodies = send_requests("openai", *collect_scenario_requests())
    violations = {violation for body in bodies for violation in VALIDATORS[dialect](body)}
    assert {"a later system message is hoisted", "the first turn must be the user's"} <= violations
    with pytest.raises(ServiceError, match="answered 400"):
        send_requests("openai", *collect_scenario_requests(), validator=VALIDATORS[dialect])


def test_last_system_message_becomes_a_note_when_there_are_no_turns():
    [body] = send_requests(
        "strict", Request((system_message("Be brief."), system_message("Greet the caller.")))
    )
    instructions, system_note = body["messages"]
    assert instructions == {"role": "system", "content": "Be brief."}
    assert system_note["role"] == "user"
    assert "Greet the caller." in system_note["content"]


def test_tool_results_are_ordered_like_their_tool_calls():
    [body] = send_requests(
        "gemini",
        Request((user_message("Both"), TWO_TOOL_BATCH[0], TWO_TOOL_BATCH[2], TWO_TOOL_BATCH[1]), TOOLS),
    )
    assert [message["content"] for message in body["messages"][2:]] == ["Did book.", "Did look."]


def test_tools_declared_only_for_the_history_are_disabled():
    [body] = send_requests("strict", Request((user_message("Book"), *SINGLE_TOOL_BATCH)))
    assert ([tool["function"]["name"] for tool in body["tools"]], body["tool_choice"]) == (["book"], "none")


def test_thought_signature_is_sent_only_to_gemini():
    tool_call_deltas = [
        {"id": "", "function": {"name": "book", "arguments": "{}"}, "extra_content": SIGNED_EXTRA},
        {"id": "", "function": {"name": "look", "arguments": "{}"}},
    ]

    async def generate_tool_calls():
        async with serve_chat(build_chunk("stop", tool_calls=tool_call_deltas), DONE) as server:
            return (await collect_output(OpenAIChat("gemini-flash", server.url)))[-2:]

    tool_calls = [
        ToolCall(tool_call.name, tool_call.arguments, tool_call.name, tool_call.extra)
        for tool_call in asyncio.run(generate_tool_calls())
    ]
    history_json = json.dumps(
        [message.to_openai() for message in (user_message("Both"), *build_tool_batch(*tool_calls))]
    )
    request = Request(tuple(map(ChatMessage.from_openai, json.loads(history_json))), TOOLS)
    [body] = send_requests("gemini", request)
    assert [tool_call.get("extra_content") for tool_call in body["messages"][1]["tool_calls"]] == [
        SIGNED_EXTRA,
        None,
    ]
    assert vendor_rules.SIGNATURE not in json.dumps(
        [send_requests("strict", request), send_requests("openai", request)]
    )


@parametrize_dialect
def test_fallback_continues_truncated_reply_with_valid_request(dialect):
    request = Request(
        (user_message("Book"), *build_tool_batch(ToolCall("book", "{}", "a", json.dumps(SIGNED_EXTRA)))),
        TOOLS,
    )

    async def run_test():
        async with (
            serve_chat(build_chunk(content="Well,"), DISCONNECT) as primary_server,
            serve_chat(*GREETING_EVENTS, validator=VALIDATORS[dialect]) as fallback_server,
        ):
            llms = [
                OpenAIChat("gemini-flash", primary_server.url),
                OpenAIChat("small", fallback_server.url, dialect=dialect),
            ]
            return "".join(await collect_output(FallbackLLM(llms, Settings()), request))

    assert asyncio.run(run_test()) == "Well, Hi there."


@pytest.mark.parametrize(
    ("model", "url", "expected_dialect"),
    [
        ("any", "https://api.anthropic.com/v1/", "strict"),
        ("any", "https://generativelanguage.googleapis.com/v1beta/openai/", "gemini"),
        ("google/gemini-flash", "http://127.0.0.1:4000", "gemini"),
        ("Claude-Haiku", "http://127.0.0.1:4000", "strict"),
        ("small", "http://127.0.0.1:4000", "openai"),
    ],
)
def test_dialect_is_inferred_from_url_then_model(model, url, expected_dialect):
    assert OpenAIChat(model, url).dialect == expected_dialect
