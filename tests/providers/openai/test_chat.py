import asyncio
import gc
import json
import time
import traceback
from email.utils import formatdate

import pytest

from cueline.messages.chat import Request, ToolCall, ToolSpec
from cueline.providers.openai_chat import OpenAIChat
from cueline.providers.openai_errors import ServiceError
from tests.providers.openai.fake_server import (
    API_KEY,
    DISCONNECT,
    DONE,
    GREETING_EVENTS,
    GREETING_REQUEST,
    STALL,
    build_chunk,
    build_tool_chunk,
    collect_output,
    serve_chat,
)

pytestmark = pytest.mark.filterwarnings("error")

BOOK_SPEC = ToolSpec("book", "Book it.", {"type": "object"})
ARGUMENTS = '{"n":1}'


def run_request(
    *events, request=GREETING_REQUEST, status=200, text=None, response_headers=None, **llm_options
):
    """Send one request to a fake server, and return the LLM's output and the server."""

    async def run_test():
        async with serve_chat(*events, status=status, text=text, headers=response_headers) as server:
            return await collect_output(OpenAIChat("small", server.url, **llm_options), request), server

    return asyncio.run(run_test())


def test_text_is_streamed():
    items, server = run_request(*GREETING_EVENTS, api_key=API_KEY, options={"temperature": 0.2})
    assert [item for item in items if item] == ["Hi", " there."]
    assert server.request_headers[0]["Authorization"] == f"Bearer {API_KEY}"
    assert server.request_bodies == [
        {
            "model": "small",
            "messages": [{"role": "user", "content": "Hello"}],
            "stream": True,
            "temperature": 0.2,
        }
    ]


def test_tools_stay_declared_when_tool_calls_are_disabled():
    _, server = run_request(
        *GREETING_EVENTS, request=Request(GREETING_REQUEST.messages, (BOOK_SPEC,), may_call=False)
    )
    function = {"name": "book", "description": "Book it.", "parameters": {"type": "object"}}
    assert server.request_bodies[0]["tools"] == [{"type": "function", "function": function}]
    assert server.request_bodies[0]["tool_choice"] == "none"


@pytest.mark.parametrize(
    "deltas",
    [
        pytest.param(
            [
                build_tool_chunk(0, "a", name="book", arguments='{"n"'),
                build_tool_chunk(1, "b", name="look"),
                build_tool_chunk(0, arguments=":1}"),
            ],
            id="interleaved",
        ),
        pytest.param(
            [
                build_tool_chunk(0, "a", name="book", arguments='{"n":1}'),
                build_tool_chunk(0, "b", name="look"),
            ],
            id="one index",
        ),
        pytest.param(
            [
                build_tool_chunk(id="a", name="book", arguments={"n": 1}),
                build_tool_chunk(id="b", name="look"),
            ],
            id="no index",
        ),
        pytest.param(
            [
                build_tool_chunk(3, "a", name="book"),
                build_tool_chunk(7, "b", name="look"),
                build_tool_chunk(3, arguments=ARGUMENTS),
            ],
            id="sparse indices",
        ),
        pytest.param(
            [build_tool_chunk(id="", name="book", arguments=ARGUMENTS), build_tool_chunk(id="", name="look")],
            id="no index and no id",
        ),
        pytest.param(
            [
                build_tool_chunk(0, "a", name="book"),
                build_tool_chunk(1, "b", name="look"),
                build_tool_chunk(id="a", arguments=ARGUMENTS),
            ],
            id="continued by id alone",
        ),
        pytest.param(
            [
                build_tool_chunk(0, "a", name="book", arguments='{"n":'),
                build_tool_chunk(0, "a", name="book", arguments="1}"),
                build_tool_chunk(0, "a", name="book", arguments=ARGUMENTS),
                build_tool_chunk(1, "b", name="look"),
                build_tool_chunk(2),
            ],
            id="repeats and an empty delta",
        ),
        pytest.param(
            [
                build_tool_chunk(0, "a", name="book", arguments="{}"),
                build_tool_chunk(0, arguments=ARGUMENTS),
                build_tool_chunk(1, "b", name="look", arguments=None),
            ],
            id="placeholders",
        ),
        pytest.param(
            [
                build_tool_chunk(0, "a", name="book", arguments=json.dumps(ARGUMENTS)),
                build_tool_chunk(1, "b", name="look", arguments="null"),
            ],
            id="encoded twice, and null",
        ),
        pytest.param(
            [
                build_tool_chunk(0, "a", name="book", arguments=ARGUMENTS),
                build_chunk("stop"),
                build_tool_chunk(0, "b", name="look"),
            ],
            id="a finish reason after each",
        ),
    ],
)
def test_tool_calls_are_assembled_and_each_event_reports_progress(deltas):
    items, _ = run_request(*deltas, build_chunk("tool_calls"), DONE)
    assert items == [""] * (len(deltas) + 1) + [ToolCall("book", '{"n":1}'), ToolCall("look", "{}")]


@pytest.mark.parametrize(
    ("events", "expected_message"),
    [
        ([build_chunk(content="Hi")], "closed the stream"),
        ([build_chunk(content="Hi"), DISCONNECT], "failed to respond"),
        ([build_chunk(content="Hi"), {"error": {"message": "Overloaded"}}], "error event: Overloaded"),
        ([build_tool_chunk(0, "a", name="book", arguments="{"), build_chunk("length"), DONE], "token limit"),
        ([build_chunk("length"), DONE], "token limit"),
        ([build_chunk("content_filter"), DONE], "content_filter"),
        (["<html>"], "not a chat completion"),
        ([build_tool_chunk(0, "a", name="book", arguments='{"n"'), DONE], "closed the stream"),
        (
            [
                build_tool_chunk(0, "a", name="book"),
                build_chunk("stop"),
                build_tool_chunk(1, "b", name="look"),
            ],
            "closed the",
        ),
        ([build_tool_chunk(0, "a", arguments=ARGUMENTS), build_chunk("tool_calls")], "no name"),
        ([build_chunk("function_call_filter: MALFORMED_FUNCTION_CALL"), DONE], "MALFORMED"),
    ],
)
def test_incomplete_response_raises(events, expected_message):
    with pytest.raises(ServiceError, match=expected_message):
        run_request(*events)


@pytest.mark.parametrize("tool_call_id", ["", "call_0"])
def test_two_tool_calls_with_one_name_stay_separate_without_distinct_ids(tool_call_id):
    deltas = [
        build_tool_chunk(id=tool_call_id, name="book", arguments=arguments)
        for arguments in (ARGUMENTS, '{"n":2}')
    ]
    items, _ = run_request(*deltas, build_chunk("stop"))
    assert items[-2:] == [ToolCall("book", ARGUMENTS), ToolCall("book", '{"n":2}')]


@pytest.mark.parametrize(
    "final_events",
    [
        [DONE],
        [build_chunk("stop")],
        [build_chunk("stop"), DISCONNECT],
        [build_chunk("stop"), STALL],
        [b": busy\n\nevent: ping\ndata: alive\n\n", build_chunk("stop"), {"choices": [], "usage": {}}, DONE],
    ],
)
def test_complete_response_is_accepted_however_the_stream_ends(final_events):
    items, _ = run_request(build_chunk(content="Hi"), *final_events)
    assert "".join(items) == "Hi"


@pytest.mark.parametrize(
    ("headers", "expected_delay_s"),
    [
        ({"Retry-After": "2"}, 2),
        ({"Retry-After": "1", "retry-after-ms": "300"}, 0.3),
        ({"Retry-After": formatdate(0, usegmt=True)}, 0),
        ({"Retry-After": "soon"}, None),
        ({}, None),
    ],
)
def test_rate_limit_error_has_retry_delay(headers, expected_delay_s):
    with pytest.raises(ServiceError, match=r"answered 429: Slow down$") as exc_info:
        run_request(status=429, text='[{"error": {"message": "Slow down"}}]', response_headers=headers)
    assert exc_info.value.retry_after_s == expected_delay_s


def test_retry_after_date_is_converted_to_seconds():
    with pytest.raises(ServiceError) as exc_info:
        run_request(
            status=503, text="", response_headers={"Retry-After": formatdate(time.time() + 60, usegmt=True)}
        )
    assert 50 < exc_info.value.retry_after_s <= 60


def test_api_key_in_custom_header_is_redacted_from_errors():
    with pytest.raises(ServiceError, match=r"Wrong key \*\*\*$"):
        run_request(status=401, text=f"Wrong key {API_KEY}", headers={"Authorization": f"Token {API_KEY}"})


def test_redirect_is_not_followed():
    async def run_test():
        async with serve_chat(*GREETING_EVENTS) as redirect_target:
            redirect_headers = {"Location": f"{redirect_target.url}/chat/completions"}
            async with serve_chat(status=307, text="", headers=redirect_headers) as server:
                with pytest.raises(ServiceError, match="answered 307"):
                    await collect_output(OpenAIChat("small", server.url, API_KEY))
            return redirect_target.request_bodies

    assert asyncio.run(run_test()) == []


def test_text_truncated_by_token_limit_is_kept():
    items, _ = run_request(build_chunk(content="Hi"), build_chunk("length"), DONE)
    assert "".join(items) == "Hi"


def test_status_error_has_server_message_without_api_key():
    with pytest.raises(ServiceError, match=r"answered 401: Wrong key \*\*\*$") as exc_info:
        run_request(status=401, text=f'{{"error": {{"message": "Wrong key {API_KEY}"}}}}', api_key=API_KEY)
    assert exc_info.value.status == 401
    assert API_KEY not in "".join(traceback.format_exception(exc_info.value))
    assert API_KEY not in repr(OpenAIChat("small", api_key=API_KEY))


def test_response_that_is_not_an_event_stream_raises():
    with pytest.raises(ServiceError, match="not an event stream"):
        run_request(text="Welcome!")


def test_connection_error_names_model_and_url():
    async def run_test():
        async with serve_chat() as server:
            llm = OpenAIChat("small", server.url)
        await collect_output(llm)

    with pytest.raises(ServiceError, match=r"small at http://127\.0\.0\.1:\d+/v1 cannot be reached"):
        asyncio.run(run_test())


def test_openai_api_key_is_not_sent_to_other_servers(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", API_KEY)
    _, server = run_request(*GREETING_EVENTS)
    assert "Authorization" not in server.request_headers[0]


def test_loopback_bypasses_proxy(monkeypatch):
    async def run_test():
        async with serve_chat(*GREETING_EVENTS) as server, serve_chat(*GREETING_EVENTS) as proxy:
            monkeypatch.setenv("http_proxy", proxy.url.removesuffix("/v1"))
            monkeypatch.setenv("no_proxy", "")
            await collect_output(OpenAIChat("small", server.url))
            return len(server.request_bodies), len(proxy.request_bodies)

    assert asyncio.run(run_test()) == (1, 0)


@pytest.mark.parametrize("keep_alive", [False, True])
def test_cancellation_closes_connection(keep_alive):
    async def run_test():
        async with serve_chat(build_chunk(content="Hi"), STALL) as server:
            task = asyncio.create_task(collect_output(OpenAIChat("small", server.url, keep_alive=keep_alive)))
            await server.stall_started.wait()
            task.cancel()
            await asyncio.wait_for(server.client_disconnected.wait(), 5)
            assert task.cancelled()

    asyncio.run(run_test())


def test_cancellation_at_any_loop_iteration_leaks_nothing():
    async def run_test():
        async with serve_chat(build_chunk(content="Hi"), STALL) as server:
            llm = OpenAIChat("small", server.url)
            await llm.load()
            for step_count in range(40):
                task = asyncio.create_task(collect_output(llm))
                for _ in range(step_count):
                    await asyncio.sleep(0)
                task.cancel()
                await asyncio.wait([task], timeout=2)
                assert task.cancelled(), step_count
        assert asyncio.all_tasks() == {asyncio.current_task()}

    asyncio.run(run_test())
    gc.collect()


def test_each_event_loop_reuses_one_connection_and_closes_it():
    async def collect_replies(llm):
        return ["".join(await collect_output(llm)) for _ in range(3)]

    async def serve_two_loops():
        async with serve_chat(*GREETING_EVENTS) as server:
            llm = OpenAIChat("small", server.url, keep_alive=True)
            for _ in range(2):
                assert await asyncio.to_thread(asyncio.run, collect_replies(llm)) == ["Hi there."] * 3
            return server.peer_addresses

    assert len(asyncio.run(serve_two_loops())) == 2
    gc.collect()
