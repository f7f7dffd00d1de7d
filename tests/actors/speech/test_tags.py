"""Tags must not reach the history, the word times or the check that a confirmation prompt was played."""

import asyncio

import pytest

from cueline import Agent, Speech, Word, tool
from cueline.providers.failover.retry_deduplication import get_unsynthesized_text, is_audio_truncated
from cueline.simulator import run_virtual
from cueline.simulator.fakes import FakeTTS, KeywordLLM, build_tool_call
from tests.support.manual_session import open_session, run_text_turn

TAGGED_TEXT = '[warmly] Your code is <break time="1s" /> <spell>four</spell> two nine seven.'


class TimedTTS(FakeTTS):
    """Reports each space-separated token as a word of 300 ms, including the parts of a tag."""

    async def synthesize(self, text):
        self.texts.append(text)
        for word in text.split():
            yield Speech(bytes(9600), 16_000, (Word(word, 0, 300),))


def add_tags(text):
    return TAGGED_TEXT if text.startswith("Your code") else text


@pytest.mark.parametrize("tts_class", [FakeTTS, TimedTTS])
@pytest.mark.parametrize("is_interrupted", [False, True])
def test_tags_from_shape_hook_reach_only_the_tts(tts_class, is_interrupted):
    async def run_session():
        tts = tts_class()
        llm = KeywordLLM({"Do it": "Your code is four two nine seven."})
        async with open_session(Agent(shape=add_tags), llm=llm, tts=tts) as (session, transport):
            session.send_text("Do it.")
            await transport.wait_for_word("nine")
            await asyncio.sleep(0.05)
            if is_interrupted:
                session.interrupt()
            await session.wait_idle()
        assert TAGGED_TEXT in tts.texts
        assert transport.played_text.startswith("Your code is four two")
        return session.history[-1].content

    stored_text = run_virtual(run_session())
    assert stored_text.startswith("Your code is four two")
    assert ("nine seven." in stored_text) != is_interrupted


def test_confirmation_prompt_with_tags_can_be_answered_during_the_closing_question():
    amounts = []

    @tool(confirm='I will pay <break time="1s"/> {amount} dollars. [pause]')
    async def pay(amount: int) -> str:
        amounts.append(amount)
        return "Paid."

    async def run_session():
        llm = KeywordLLM(
            {"Do it": build_tool_call("pay", amount=15), "Yes": build_tool_call("pay", amount=15)}
        )
        async with open_session(Agent(tools=[pay]), llm=llm) as (session, transport):
            session.send_text("Do it.")
            await transport.wait_for_word("that")
            await run_text_turn(session, "Yes.")

    run_virtual(run_session())
    assert amounts == [15]


@pytest.mark.parametrize("words", [["Your", "code", "is"], ["[warmly]", "Your", "code", "is", "<break"]])
def test_tts_retry_gets_no_partial_tag(words):
    chunks = [Speech(bytes(2), 16_000, (Word(word, 0, 1),)) for word in words]
    assert get_unsynthesized_text(TAGGED_TEXT, chunks) == "four two nine seven."
    assert get_unsynthesized_text(TAGGED_TEXT, []) == TAGGED_TEXT


def test_final_tag_without_word_time_is_not_missing_audio():
    assert not is_audio_truncated("Bye. [laughs]", [Speech(bytes(2), 16_000, (Word("Bye.", 0, 1),))])
