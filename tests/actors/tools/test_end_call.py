"""Ending a phone call: hang-up, transfer and idle timeout."""

import asyncio

import pytest

from cueline import Agent, HangUp, Settings, ToolContext, ToolError, Transcript, Transfer, tool
from cueline.events import Closed
from cueline.simulator import run_virtual
from cueline.simulator.fakes import FakeTransport, KeywordLLM, build_tool_call
from tests.support.manual_session import collect_events, open_session, run_text_turn, use_virtual_time

LONG_GOODBYE = "Thank you very much for calling us today, goodbye."


class RecordingPhoneTransport(FakeTransport):
    """Appends `("hang up" or the transfer target, the text played so far)` to `end_attempts`."""

    def __init__(self, transfer_error=None):
        super().__init__()
        self.end_attempts = []
        self.transfer_error = transfer_error

    async def hang_up(self):
        self.end_attempts.append(("hang up", self._get_fully_played_text()))

    async def transfer(self, to):
        self.end_attempts.append((to, self._get_fully_played_text()))
        await asyncio.sleep(1)
        if self.transfer_error:
            raise self.transfer_error

    def _get_fully_played_text(self):
        return " ".join(word.word for word in self.played_words if word.end <= self.now() and not word.cut)


def create_agent_returning(result, delay_seconds=0):
    @tool(repeatable=True)
    async def work():
        await asyncio.sleep(delay_seconds)
        return result

    return Agent(tools=[work])


@pytest.mark.parametrize(
    ("result", "expected_attempt", "expected_reason"),
    [
        (HangUp("Goodbye."), ("hang up", "Goodbye."), "application"),
        (HangUp(), ("hang up", "All done."), "application"),
        (HangUp(""), ("hang up", ""), "application"),
        (Transfer("+15550100", "Connecting you."), ("+15550100", "Connecting you."), "transferred"),
    ],
)
def test_transport_ends_the_call_after_the_goodbye_has_played(result, expected_attempt, expected_reason):
    async def run_session():
        agent = create_agent_returning(result)
        async with open_session(agent, RecordingPhoneTransport()) as (session, transport):
            closed_events = collect_events(session, Closed)
            session.send_text("That is all.")
            await session.wait_closed()
        return transport.end_attempts, closed_events

    assert run_virtual(run_session()) == ([expected_attempt], [Closed(expected_reason)])


@use_virtual_time
async def test_preamble_of_a_hang_up_tool_call_replaces_the_goodbye():
    llm = KeywordLLM({"all": ["Bye now.", build_tool_call("work")]})
    agent = create_agent_returning(HangUp())
    async with open_session(agent, RecordingPhoneTransport(), llm=llm) as (session, transport):
        session.send_text("That is all.")
        await session.wait_closed()
    assert transport.end_attempts == [("hang up", "Bye now.")]


@use_virtual_time
async def test_repeated_hang_up_ends_the_call_once():
    async with open_session(transport=RecordingPhoneTransport()) as (session, transport):
        handles = [session.hang_up("Goodbye."), session.hang_up("Goodbye.")]
        assert [await handle for handle in handles] == [True, True]
        assert await session.hang_up("Goodbye.") is False
    assert transport.end_attempts == [("hang up", "Goodbye.")]


@use_virtual_time
async def test_barge_in_during_the_goodbye_cancels_the_hang_up():
    async with open_session(transport=RecordingPhoneTransport()) as (session, transport):
        handle = session.hang_up(LONG_GOODBYE)
        await transport.wait_for_word("much")
        await transport.send_utterance("Wait, one more thing.")
        assert await handle is False
        await session.wait_idle()
        await asyncio.sleep(5)
        assert transport.end_attempts == []
        assert transport.played_text.endswith("All done.")


@pytest.mark.parametrize("text", ["Okay thanks.", "Bye.", "Thanks, you too, bye bye."])
def test_user_farewell_during_the_goodbye_does_not_cancel_the_hang_up(text):
    async def run_session():
        async with open_session(transport=RecordingPhoneTransport()) as (session, transport):
            handle = session.hang_up(LONG_GOODBYE)
            await transport.wait_for_word("much")
            await transport.send_utterance(text)
            return await handle, transport.played_text.count("goodbye")

    assert run_virtual(run_session()) == (True, 1)


@use_virtual_time
async def test_uninterruptible_hang_up_ignores_barge_in():
    async with open_session(transport=RecordingPhoneTransport()) as (session, transport):
        handle = session.hang_up(LONG_GOODBYE, interruptible=False)
        await transport.wait_for_word("much")
        await transport.send_utterance("Wait, one more thing.")
        assert await handle
    assert transport.end_attempts == [("hang up", LONG_GOODBYE)]


@use_virtual_time
async def test_user_turn_during_a_hang_up_tool_cancels_the_hang_up():
    llm = KeywordLLM({"all": build_tool_call("work"), "": "Of course."})
    agent = create_agent_returning(HangUp("Goodbye."), delay_seconds=2)
    async with open_session(agent, RecordingPhoneTransport(), llm=llm) as (session, transport):
        session.send_text("That is all.")
        await asyncio.sleep(1)
        await transport.send_utterance("Oh wait, one more thing.")
        await asyncio.sleep(10)
        assert transport.end_attempts == []
        assert transport.played_text == "Of course."


@use_virtual_time
async def test_running_write_is_reported_before_the_hang_up():
    agent = create_agent_returning("row 7", delay_seconds=3)
    async with open_session(agent, RecordingPhoneTransport()) as (session, transport):
        session.send_text("Book it.")
        await asyncio.sleep(1)
        await session.hang_up("Goodbye.")
    assert transport.end_attempts == [("hang up", "One moment. All done. Goodbye.")]


@pytest.mark.parametrize(
    "create_transport", [lambda: RecordingPhoneTransport(ToolError("It is busy.")), FakeTransport]
)
def test_failed_transfer_is_reported_to_the_user(create_transport):
    async def run_session():
        llm = KeywordLLM({"": "Sorry, no luck."})
        async with open_session(transport=create_transport(), llm=llm) as (session, transport):
            assert await session.transfer("+15550100", "Connecting you.") is False
            await session.wait_idle()
        assert "did not go through" in llm.requests[-1].messages[-1].content
        return transport.played_text

    assert run_virtual(run_session()) == "Connecting you. Sorry, no luck."


IDLE_SETTINGS = Settings(idle_prompt_ms=5000, idle_hang_up_ms=4000)


@use_virtual_time
async def test_idle_timeout_plays_a_prompt_and_then_hangs_up():
    agent = Agent(greeting="Hello.", settings=IDLE_SETTINGS)
    async with open_session(agent, RecordingPhoneTransport()) as (session, transport):
        closed_events = collect_events(session, Closed)
        await session.wait_closed()
    language = IDLE_SETTINGS.language
    greeting_word, first_prompt_word, *_ = transport.played_words
    assert transport.end_attempts == [("hang up", f"Hello. {language.still_there} {language.goodbye}")]
    assert 5000 <= first_prompt_word.start - greeting_word.end < 5200
    assert closed_events == [Closed("idle")]


@use_virtual_time
async def test_user_turn_resets_the_idle_timer():
    async with open_session(Agent(settings=IDLE_SETTINGS), RecordingPhoneTransport()) as (session, transport):
        await transport.wait_for_word("there")
        await session.wait_idle()
        await transport.send_utterance("Yes.")
        await session.wait_closed()
    assert transport.played_text.count(IDLE_SETTINGS.language.still_there) == 2


@use_virtual_time
async def test_idle_timer_does_not_run_during_a_tool_call_or_user_speech():
    agent = Agent(tools=create_agent_returning("row 7", delay_seconds=25).tools, settings=IDLE_SETTINGS)
    async with open_session(agent, RecordingPhoneTransport()) as (session, transport):
        await run_text_turn(session)
        for _ in range(10):
            await transport.send_utterance("and then there is the")
        assert IDLE_SETTINGS.language.still_there not in transport.played_text
        assert transport.end_attempts == []


@use_virtual_time
async def test_idle_timeout_is_disabled_by_default():
    async with open_session(transport=RecordingPhoneTransport()) as (_, transport):
        await asyncio.sleep(3600)
        assert transport.played_text == ""
        assert transport.end_attempts == []


@use_virtual_time
async def test_goodbye_waits_for_a_tools_dtmf_input():
    async def pay(ctx: ToolContext) -> str:
        return await ctx.keypad("Card?", digits=2)

    agent = Agent(tools=[pay, *create_agent_returning(HangUp("Goodbye.")).tools])
    llm = KeywordLLM({"Pay,": [build_tool_call("pay"), build_tool_call("work")], "": "Paid."})
    async with open_session(agent, RecordingPhoneTransport(), llm=llm) as (session, transport):
        session.send_text("Pay, and that is all.")
        await asyncio.sleep(8)
        await transport.send_dtmf("12")
        await session.wait_closed()
    assert transport.end_attempts == [("hang up", "Card? Paid. Goodbye.")]


@use_virtual_time
async def test_goodbye_waits_for_a_pending_confirmation():
    async def pay() -> None: ...

    agent = Agent(tools=[tool(pay, confirm="Pay now?"), *create_agent_returning(HangUp("Goodbye.")).tools])
    llm = KeywordLLM({"Pay,": [build_tool_call("pay"), build_tool_call("work")]})
    async with open_session(agent, RecordingPhoneTransport(), llm=llm) as (session, transport):
        session.send_text("Pay, and that is all.")
        await asyncio.sleep(15)
        assert transport.played_text == "Pay now?"
        await session.wait_closed()
    assert transport.end_attempts == [("hang up", "Pay now? Goodbye.")]


@use_virtual_time
async def test_uninterruptible_hang_up_does_not_wait_for_the_end_of_user_speech():
    async with open_session(transport=RecordingPhoneTransport()) as (session, transport):
        for index in range(4):
            await transport.send_speech(900, Transcript(f"and another thing {index} and", final=True))
            if index == 1:
                session.hang_up("Time is up.", interruptible=False)
    assert transport.end_attempts == [("hang up", "Time is up.")]


@pytest.mark.parametrize("provider_name", ["llm", "tts"])
def test_transfer_succeeds_when_a_provider_fails(provider_name):
    class FailingProvider:
        async def generate(self, _):
            raise OSError
            yield

        synthesize = generate

    async def run_session():
        providers = {provider_name: FailingProvider()}
        async with open_session(transport=RecordingPhoneTransport(), **providers) as (session, _):
            session.send_text("Hello there.")
            return await session.transfer("+15550100", "Hold on.")

    assert run_virtual(run_session())


@use_virtual_time
async def test_idle_timer_does_not_run_during_untranscribed_speech():
    agent = Agent(settings=Settings(idle_hang_up_ms=4000))
    async with open_session(agent, RecordingPhoneTransport()) as (session, transport):
        await asyncio.sleep(3)
        await transport.send_utterance(
            "I was just looking for the letter that you sent to me last week, sorry."
        )
        await session.wait_idle()
        assert transport.played_text == "All done."


@pytest.mark.parametrize(
    ("turn_start_seconds", "result", "expected_targets"),
    [
        (4, Transfer("+15550100", "Connecting you."), ["+15550100"]),
        (12.05, Transfer("+15550100", "Connecting you."), []),
        (4, HangUp("Goodbye."), []),
    ],
)
def test_only_an_unanswered_turn_cancels_a_slow_transfer(turn_start_seconds, result, expected_targets):
    async def run_session():
        llm = KeywordLLM({"human": build_tool_call("work")})
        agent = create_agent_returning(result, delay_seconds=12)
        async with open_session(agent, RecordingPhoneTransport(), llm=llm) as (session, transport):
            session.send_text("A human, please.")
            await asyncio.sleep(turn_start_seconds)
            session.send_text("Hello?")
            await asyncio.sleep(30)
        return [target for target, _ in transport.end_attempts]

    assert run_virtual(run_session()) == expected_targets


@pytest.mark.parametrize(
    ("error", "expected_text"),
    [
        (TimeoutError(), "Outcome unknown: the transfer timed out"),
        (ConnectionError(), "Outcome unknown: the transfer ran into an error"),
        (ToolError("Busy."), "The transfer did not go through"),
    ],
)
def test_only_a_tool_error_reports_a_transfer_as_failed(error, expected_text):
    async def run_session():
        llm = KeywordLLM({})
        async with open_session(transport=RecordingPhoneTransport(error), llm=llm) as (session, _):
            assert await session.transfer("+15550100") is False
            await asyncio.sleep(1)
        return llm.requests[-1].messages[-1].content

    assert run_virtual(run_session()).startswith(expected_text)
