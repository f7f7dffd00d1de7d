import asyncio
import json

import pytest
from livekit.agents import llm

from cueline import ChatMessage, Request, Settings, ToolCall
from cueline.messages.chat import ToolSpec
from cueline.providers._livekit.invocation import PluginError
from cueline.providers.failover.llm import FallbackLLM
from cueline.session.providers import normalize_providers
from cueline.simulator.fakes import wait_until
from tests.providers.livekit.fake_vendors import (
    API_KEY,
    DISCONNECT,
    STALL,
    build_tool_delta,
    run_with_vendors,
)

BOOK_SPEC = ToolSpec("book", "Book a visit.", {"type": "object", "properties": {"day": {"type": "string"}}})
GREETING_MESSAGES = (ChatMessage("system", "Be brief."), ChatMessage("user", "Hello"))


def wrap_llm(plugin):
    return normalize_providers("llm", plugin)[0]


async def collect_output(provider, request):
    return [item async for item in provider.generate(request) if item]


def build_history(*tool_calls, preamble=""):
    results = (ChatMessage("tool", "Booked.", call_id=tool_call.id) for tool_call in tool_calls)
    return (*GREETING_MESSAGES, ChatMessage("assistant", preamble, tool_calls), *results)


def test_text_and_tool_calls_are_forwarded():
    async def run_test(vendors):
        monday_delta = build_tool_delta("book", {"day": "Monday"})
        friday_delta = build_tool_delta("book", {"day": "Friday"}, index=1)
        vendors.replies.append(["One ", "moment.", monday_delta, friday_delta])
        assert await collect_output(
            wrap_llm(vendors.create_openai_llm()), Request(GREETING_MESSAGES, (BOOK_SPEC,))
        ) == [
            "One ",
            "moment.",
            ToolCall("book", '{"day": "Monday"}'),
            ToolCall("book", '{"day": "Friday"}'),
        ]
        (body,) = vendors.chat_requests
        assert body["messages"] == [message.to_openai() for message in GREETING_MESSAGES]
        assert body["tools"][0]["function"]["parameters"] == BOOK_SPEC.parameters
        assert "tool_choice" not in body

    run_with_vendors(run_test)


def test_tool_batch_stays_one_message_and_tool_calls_can_be_disabled():
    async def run_test(vendors):
        vendors.replies.append(["Done."])
        valid_tool_call = ToolCall("book", '{"day": "Monday"}', "a")
        history = build_history(valid_tool_call, ToolCall("book", '{"day', "b"), preamble="One moment.")
        await collect_output(
            wrap_llm(vendors.create_openai_llm()), Request(history, (BOOK_SPEC,), may_call=False)
        )
        expected_history = build_history(valid_tool_call, ToolCall("book", "{}", "b"), preamble="One moment.")
        (body,) = vendors.chat_requests
        assert body["messages"] == [message.to_openai() for message in expected_history]
        assert (body["tool_choice"], len(body["tools"])) == ("none", 1)

    run_with_vendors(run_test)


def test_tool_call_extra_is_sent_back_to_vendor():
    async def run_test(vendors):
        extra = {"google": {"thought_signature": "c2ln"}}
        provider = wrap_llm(vendors.create_openai_llm())
        vendors.replies.extend(([build_tool_delta("book", {}, extra_content=extra)], ["Done."]))
        (tool_call,) = await collect_output(provider, Request(GREETING_MESSAGES, (BOOK_SPEC,)))
        await collect_output(
            provider, Request(build_history(ToolCall("book", "{}", "a", tool_call.extra)), (BOOK_SPEC,))
        )
        assert vendors.chat_requests[1]["messages"][2]["tool_calls"][0]["extra_content"] == extra

    run_with_vendors(run_test)


class FakeGoogleLLM(llm.LLM):
    """Stores and looks up thought signatures as Google's plugin does."""

    __module__ = "livekit.plugins.google.llm"

    def __init__(self):
        super().__init__()
        self._thought_signatures = {}
        self.turns = []

    def chat(self, *, chat_ctx, tools, conn_options, **_):
        self.turns, _ = chat_ctx.to_provider_format("google", thought_signatures=self._thought_signatures)
        return FakeGoogleLLMStream(self, chat_ctx=chat_ctx, tools=tools, conn_options=conn_options)


class FakeGoogleLLMStream(llm.LLMStream):
    async def _run(self):
        self._llm._thought_signatures["vendor0"] = b"\xffsigned"
        tool_call = llm.FunctionToolCall(name="book", arguments="{}", call_id="vendor0")
        self._event_ch.send_nowait(llm.ChatChunk(id="c", delta=llm.ChoiceDelta(tool_calls=[tool_call])))


def test_thought_signature_survives_new_tool_call_id_and_restart():
    (tool_call,) = asyncio.run(
        collect_output(wrap_llm(FakeGoogleLLM()), Request(GREETING_MESSAGES, (BOOK_SPEC,)))
    )
    assert "thought_signature" in json.loads(tool_call.extra)["google"]
    restarted_plugin = FakeGoogleLLM()
    asyncio.run(
        collect_output(
            wrap_llm(restarted_plugin),
            Request(build_history(ToolCall("book", "{}", "call00001", tool_call.extra))),
        )
    )
    (tool_call_part,) = restarted_plugin.turns[1]["parts"]
    (result_part,) = restarted_plugin.turns[2]["parts"]
    assert tool_call_part["thought_signature"] == b"\xffsigned"
    assert result_part["function_response"]["id"] == tool_call_part["function_call"]["id"]
    assert result_part["function_response"]["name"] == "book"


@pytest.mark.parametrize("status", [401, 503])
def test_error_status_is_not_retried_and_api_key_is_redacted(status):
    async def run_test(vendors):
        vendors.error_statuses["chat"] = status
        with pytest.raises(
            PluginError, match=rf"plugins\.openai.*{status}.*Refused the key \*\*\*"
        ) as exc_info:
            await collect_output(wrap_llm(vendors.create_openai_llm()), Request(GREETING_MESSAGES))
        assert API_KEY not in str(exc_info.value)
        assert exc_info.value.__cause__ is None
        assert vendors.request_counts["chat"] == 1

    run_with_vendors(run_test)


def test_next_plugin_continues_after_disconnect():
    async def run_test(vendors):
        vendors.replies.extend((["We open ", "at", DISCONNECT], ["We open at nine."]))
        fallback_llm = FallbackLLM(
            normalize_providers("llm", [vendors.create_openai_llm(), vendors.create_openai_llm()]), Settings()
        )
        assert "".join(await collect_output(fallback_llm, Request(GREETING_MESSAGES))) == "We open at nine."
        assert vendors.request_counts["chat"] == 2

    run_with_vendors(run_test)


def test_cancellation_closes_connection():
    async def run_test(vendors):
        vendors.replies.append(["We open", STALL])
        task = asyncio.create_task(
            collect_output(wrap_llm(vendors.create_openai_llm()), Request(GREETING_MESSAGES))
        )
        await wait_until(lambda: vendors.chat_requests)
        task.cancel()
        await wait_until(lambda: task.cancelled() and not vendors.open_stream_counts["chat"])
        assert not [task for task in asyncio.all_tasks() if task.get_name().startswith("LLM.")]

    run_with_vendors(run_test)
