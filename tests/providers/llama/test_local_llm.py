"""`LocalLLM` with the real llama.cpp server."""

import asyncio
import os
import subprocess
import sys
import time

import httpx
import pytest

from cueline.messages.chat import ChatMessage, Request, ToolCall, ToolSpec
from cueline.providers.llama import LocalLLM
from cueline.providers.openai_chat import OpenAIChat
from cueline.providers.openai_errors import ServiceError

pytestmark = [pytest.mark.models, pytest.mark.timeout(240)]

SMALLEST_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LONG_RESPONSE_OPTIONS = {"ignore_eos": True, "max_tokens": 3000}


def build_tool_spec(name, description, *parameters):
    properties = {parameter: {"type": "string"} for parameter in parameters}
    return ToolSpec(name, description, {"type": "object", "properties": properties, "required": parameters})


TRACK_TOOL = build_tool_spec("track_parcel", "Find where a parcel is.", "number")
REDIRECT_TOOL = build_tool_spec("redirect_parcel", "Send a parcel to another city.", "number", "city")
INSTRUCTIONS = ChatMessage("system", "You answer the phone for a courier. Keep spoken answers short.")
QUESTION_REQUEST = Request((ChatMessage("user", "What is the capital of France?"),))


async def generate_response(llm, request=QUESTION_REQUEST):
    items = [item async for item in llm.generate(request)]
    text = "".join(item for item in items if isinstance(item, str))
    return text, [item for item in items if isinstance(item, ToolCall)]


def get_server():
    return asyncio.run(LocalLLM(SMALLEST_MODEL)._get_server())


def test_generate_loads_model_on_first_use():
    text, _ = asyncio.run(generate_response(LocalLLM(SMALLEST_MODEL)))
    assert "Paris" in text


def test_chat_template_renders_all_message_sequences():
    messages = [
        INSTRUCTIONS,
        ChatMessage("assistant", "Hello."),
        ChatMessage("assistant", "Anyone there?"),
        ChatMessage("user", "Yes."),
        ChatMessage("user", "Where is parcel 7?"),
        ChatMessage("assistant", "One moment.", (ToolCall("track_parcel", '{"number":"7"}', "call00001"),)),
        ChatMessage("tool", "In progress.", call_id="call00001"),
        ChatMessage("system", "Apologise for the wait."),
    ]
    prompt = httpx.post(
        f"{get_server().url}/apply-template",
        headers={"Authorization": f"Bearer {get_server().api_key}"},
        json={"messages": [message.to_openai() for message in messages]},
        trust_env=False,
    ).json()["prompt"]

    content_indexes = [prompt.index(message.content) for message in messages]
    assert content_indexes == sorted(content_indexes)
    assert 'One moment.\n<tool_call>\n{"name": "track_parcel", "arguments": {"number": "7"}}' in prompt
    assert prompt.endswith("Apologise for the wait.<|im_end|>\n<|im_start|>assistant\n")


def test_malformed_tool_call_in_history_is_accepted():
    messages = (
        ChatMessage("user", "Where is parcel 7?"),
        ChatMessage("assistant", "", (ToolCall("track_parcel", '{"number": ', "call00001"),)),
        ChatMessage("tool", "That was not JSON.", call_id="call00001"),
    )
    llm = LocalLLM(SMALLEST_MODEL, options={"max_tokens": 8})
    text, _ = asyncio.run(generate_response(llm, Request(messages, (TRACK_TOOL,), may_call=False)))
    assert text


def test_no_markup_is_generated_when_tool_calls_are_disabled():
    biased_llm = LocalLLM(SMALLEST_MODEL, options={"max_tokens": 8, "logit_bias": [["<", 100], ["{", 100]]})
    text, tool_calls = asyncio.run(
        generate_response(biased_llm, Request(QUESTION_REQUEST.messages, (TRACK_TOOL,), may_call=False))
    )
    assert text
    assert not tool_calls
    assert not set("<{") & set(text)


def test_priming_reduces_first_response_latency_and_runs_once():
    async def measure_seconds(awaitable):
        start_time = time.perf_counter()
        await awaitable
        return time.perf_counter() - start_time

    async def run_requests():
        llm = LocalLLM(SMALLEST_MODEL, options={"max_tokens": 1})
        priming_request = Request((ChatMessage("system", "Be kind to every caller. " * 100),))
        await llm.load()
        cold_cache_s = await measure_seconds(llm.prime(priming_request))
        assert await measure_seconds(llm.prime(priming_request)) < cold_cache_s / 20
        assert (
            await measure_seconds(
                generate_response(llm, Request(priming_request.messages + QUESTION_REQUEST.messages))
            )
            < cold_cache_s / 3
        )

    asyncio.run(run_requests())


@pytest.mark.parametrize("cancel_delay_s", [0.02, 0.5], ids=["prompt processing", "generating"])
def test_cancelled_request_does_not_block_next_request(cancel_delay_s):
    async def run_requests():
        llm = LocalLLM(SMALLEST_MODEL, options=LONG_RESPONSE_OPTIONS)
        await llm.load()
        start_time = time.perf_counter()
        baseline_request = Request((ChatMessage("user", f"{cancel_delay_s} is a delay. " * 20),))
        await generate_response(LocalLLM(SMALLEST_MODEL, options={"max_tokens": 8}), baseline_request)
        timeout_s = 8 + 6 * (time.perf_counter() - start_time)  # Far less than 3000 tokens take.
        for index in range(3):
            request = Request((ChatMessage("user", f"{index} is a number. " * 20),))
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(generate_response(llm, request), cancel_delay_s)
        return await asyncio.wait_for(
            generate_response(LocalLLM(SMALLEST_MODEL, options={"max_tokens": 16})), timeout_s
        )

    text, _ = asyncio.run(run_requests())
    assert "Paris" in text


def test_server_binds_to_loopback_and_requires_api_key():
    assert get_server().url.startswith("http://127.0.0.1:")
    with pytest.raises(ServiceError, match="answered 401"):
        asyncio.run(generate_response(OpenAIChat("any", f"{get_server().url}/v1")))


def test_killed_server_is_restarted():
    old_server = get_server()
    old_server.process.stop()
    text, _ = asyncio.run(generate_response(LocalLLM(SMALLEST_MODEL)))
    assert "Paris" in text
    assert get_server().api_key != old_server.api_key


def test_exit_during_response_prints_nothing():
    get_server()  # Download the model here, so that the subprocess prints no progress bar.
    script = f"""
import asyncio
from cueline.messages.chat import ChatMessage, Request
from cueline.providers.llama import LocalLLM
async def read_response(start_event):
    llm = LocalLLM({SMALLEST_MODEL!r}, options={LONG_RESPONSE_OPTIONS})
    async for _ in llm.generate(Request((ChatMessage("user", "Hi"),))):
        start_event.set()
async def main():
    start_event = asyncio.Event()
    reader_task = asyncio.create_task(read_response(start_event))
    await start_event.wait()
asyncio.run(main())
"""
    process = subprocess.run([sys.executable, "-W", "error", "-c", script], capture_output=True, timeout=120)
    assert (process.returncode, process.stdout, process.stderr) == (0, b"", b"")


@pytest.mark.timeout(1800)
@pytest.mark.skipif(
    "TEST_DEFAULT_LLM" not in os.environ, reason="downloads 6 GB; set TEST_DEFAULT_LLM=1 to run"
)
@pytest.mark.parametrize(
    ("user_text", "expected_tool_names"),
    [
        ("Where is parcel 4417?", ["track_parcel"]),
        ("Please send parcel 4417 to Leeds instead.", ["redirect_parcel"]),
        ("I'm calling about a parcel.", []),
        ("Thanks, goodbye.", []),
    ],
)
def test_default_model_makes_expected_tool_calls(user_text, expected_tool_names):
    messages = (
        INSTRUCTIONS,
        ChatMessage("assistant", "Hello, how can I help?"),
        ChatMessage("user", user_text),
    )
    _, tool_calls = asyncio.run(generate_response(LocalLLM(), Request(messages, (TRACK_TOOL, REDIRECT_TOOL))))
    assert [tool_call.name for tool_call in tool_calls] == expected_tool_names


def test_server_exits_when_parent_dies():
    get_server()
    script = f"""
import asyncio, os
from cueline.providers.llama import LocalLLM
print(asyncio.run(LocalLLM({SMALLEST_MODEL!r})._get_server()).url, flush=True)
os._exit(1)
"""
    server_url = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout.strip()

    def poll_health():
        for _ in range(100):
            httpx.get(f"{server_url}/health", trust_env=False)
            time.sleep(0.05)

    assert server_url.startswith("http://127.0.0.1:")
    with pytest.raises(httpx.TransportError):
        poll_health()
