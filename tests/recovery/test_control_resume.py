"""What a resumed session does with a pending end of call, a handoff, an idle timer and a confirmation."""

import asyncio

import pytest

from cueline import Agent, Transfer, tool
from cueline.events import CallChanged, Closed
from cueline.journal import read_call
from cueline.messages.end_call import TRANSFER_TOOL_NAME
from cueline.simulator.fakes import KeywordLLM, wait_until
from tests.support.clinic import MemoryJournal, read_events
from tests.support.control_flows import (
    IDLE_SETTINGS,
    TRANSFER_TARGET,
    Backend,
    PhoneTransport,
    create_session,
)
from tests.support.manual_session import run_text_turn, use_virtual_time

CALL_ID = "call-1"
SETTLE_SECONDS = 20


def open_journaled_session(agent, transport, journal, **options):
    return create_session(agent, transport, journal=journal, call_id=CALL_ID, **options)


async def kill_at_word(agent, user_text, word):
    """Return the journal that is left if the process dies as `word` begins to play."""
    journal = MemoryJournal()
    transport = PhoneTransport()
    async with open_journaled_session(agent, transport, journal) as session:
        if user_text:
            session.send_text(user_text)
        await transport.wait_for_word(word)
        return journal.take_snapshot()


async def resume_and_settle(agent, journal, **options):
    transport = PhoneTransport()
    async with open_journaled_session(agent, transport, journal, **options) as session:
        await asyncio.sleep(SETTLE_SECONDS)
    return session, transport


async def get_transfer_states(journal):
    stored_session = await read_call(journal, CALL_ID)
    return [write.state for write in stored_session.writes if write.call.name == TRANSFER_TOOL_NAME]


@pytest.mark.parametrize(
    ("tool_name", "goodbye", "target"),
    [("end_call", "Farewell.", None), ("transfer", "Connecting.", TRANSFER_TARGET)],
)
@use_virtual_time
async def test_pending_end_call_completes_after_resume_and_only_once(tool_name, goodbye, target):
    agent = Backend().create_agent()
    journal = await kill_at_word(agent, f"Run {tool_name}.", goodbye)
    _, transport = await resume_and_settle(agent, journal)
    assert transport.end_attempts == [target]
    assert transport.played_text.endswith(goodbye)
    _, transport = await resume_and_settle(agent, journal)
    assert transport.end_attempts == []


@use_virtual_time
async def test_end_call_that_the_user_cancelled_is_not_resumed():
    agent = Backend().create_agent()
    journal = MemoryJournal()
    transport = PhoneTransport()
    async with open_journaled_session(agent, transport, journal) as session:
        session.send_text("Run end_call.")
        await transport.wait_for_word("Farewell")
        await run_text_turn(session, "Wait, one more thing.")
        journal = journal.take_snapshot()
    _, transport = await resume_and_settle(agent, journal)
    assert transport.end_attempts == []


@use_virtual_time
async def test_transfer_in_flight_is_unknown_after_resume_and_is_not_repeated():
    agent = Backend().create_agent()
    journal = MemoryJournal()
    transport = PhoneTransport()
    async with open_journaled_session(agent, transport, journal) as session:
        session.transfer(TRANSFER_TARGET)
        await wait_until(lambda: transport.end_attempts)
        journal = journal.take_snapshot()
    for expected_report_count in (1, 0):
        llm = KeywordLLM({})
        _, transport = await resume_and_settle(agent, journal, llm=llm)
        assert transport.end_attempts == []
        assert await get_transfer_states(journal) == ["unknown"]
        assert llm.requests[-1].messages[-1].content.count("Outcome unknown") == expected_report_count


@pytest.mark.parametrize(("transfer_seconds", "expected_state"), [(1, "done"), (100, "unknown")])
@use_virtual_time
async def test_transfer_is_a_journalled_write_with_no_tool_event(transfer_seconds, expected_state):
    journal = MemoryJournal()
    async with open_journaled_session(Agent(), PhoneTransport(transfer_seconds), journal) as session:
        assert await session.transfer(TRANSFER_TARGET) == (expected_state == "done")
    assert await get_transfer_states(journal) == [expected_state]
    assert await read_events(session, CallChanged) == []


@pytest.mark.parametrize(("intent_delay_seconds", "is_intent_stored"), [(0.5, True), (4, False)])
@use_virtual_time
async def test_transfer_waits_up_to_a_second_for_its_intent(intent_delay_seconds, is_intent_stored):
    journal = MemoryJournal()
    journal.intent_delay_seconds = intent_delay_seconds
    states_at_start = []

    class InspectingTransport(PhoneTransport):
        async def transfer(self, to):
            states_at_start.append(await get_transfer_states(journal))

    async with open_journaled_session(Agent(), InspectingTransport(), journal) as session:
        assert await session.transfer(TRANSFER_TARGET)
    assert [bool(states) for states in states_at_start] == [is_intent_stored]


@use_virtual_time
async def test_interruption_while_the_intent_is_stored_cancels_the_transfer():
    journal = MemoryJournal()
    journal.intent_delay_seconds = 0.5
    transport = PhoneTransport()
    async with open_journaled_session(Agent(), transport, journal) as session:
        handle = session.transfer(TRANSFER_TARGET)
        await asyncio.sleep(0.2)
        await run_text_turn(session, "Wait.")
        assert await handle is False
    assert transport.end_attempts == []
    assert await get_transfer_states(journal) == []


@use_virtual_time
async def test_transfer_target_of_a_sensitive_tool_stays_out_of_the_journal():
    @tool(repeatable=True, sensitive=True)
    async def transfer():
        return Transfer(TRANSFER_TARGET, "Connecting.")

    journal = MemoryJournal()
    transport = PhoneTransport()
    async with open_journaled_session(Agent(tools=[transfer]), transport, journal) as session:
        session.send_text("Run transfer.")
        await session.wait_closed()
    assert transport.end_attempts == [TRANSFER_TARGET]
    assert not any(TRANSFER_TARGET.encode() in row for row in journal.rows)


@use_virtual_time
async def test_handoff_survives_resume_without_a_second_greeting():
    backend = Backend()
    agent = backend.create_agent()
    journal = await kill_at_word(agent, "Run hand_off.", "Billing")
    session, transport = await resume_and_settle(agent, journal)
    assert session.agent is backend.billing
    assert "Billing" not in transport.played_text


@use_virtual_time
async def test_idle_timeout_restarts_after_resume():
    agent = Agent(settings=IDLE_SETTINGS)
    journal = await kill_at_word(agent, "", "Goodbye")
    session, transport = await resume_and_settle(agent, journal)
    language = IDLE_SETTINGS.language
    assert transport.played_text == f"Go on. {language.still_there} {language.goodbye}"
    assert await read_events(session, Closed) == [Closed("idle")]


@pytest.mark.parametrize("is_killed", [False, True])
@pytest.mark.parametrize("is_prompt_complete", [False, True])
@use_virtual_time
async def test_pending_confirmation_is_prompted_again_after_resume(is_killed, is_prompt_complete):
    backend = Backend()
    journal = MemoryJournal()
    transport = PhoneTransport()
    async with open_journaled_session(backend.create_agent(), transport, journal) as session:
        session.send_text("Run pay.")
        await (session.wait_idle() if is_prompt_complete else transport.wait_for_word("Pay"))
        killed_journal = journal.take_snapshot()
    transport = PhoneTransport()
    journal = killed_journal if is_killed else journal
    async with open_journaled_session(
        backend.create_agent(), transport, journal, llm=KeywordLLM({})
    ) as session:
        await session.wait_idle()
        assert transport.played_text == "Go on. Pay now?"
        assert backend.payments == []
        await run_text_turn(session, "Yes.")
    assert backend.payments == ["confirmed"]


@use_virtual_time
async def test_yes_before_the_repeated_prompt_does_not_confirm():
    backend = Backend()
    journal = await kill_at_word(backend.create_agent(), "Run pay.", "now")
    transport = PhoneTransport()
    async with open_journaled_session(backend.create_agent(), transport, journal) as session:
        await run_text_turn(session, "Yes.")
        assert transport.played_text.endswith("Pay now?")
    assert backend.payments == []


@pytest.mark.parametrize("answer", ["No.", "Yes."])
@use_virtual_time
async def test_answered_confirmation_is_not_prompted_after_resume(answer):
    backend = Backend()
    journal = MemoryJournal()
    async with open_journaled_session(backend.create_agent(), PhoneTransport(), journal) as session:
        await run_text_turn(session, "Run pay.")
        await run_text_turn(session, answer)
    _, transport = await resume_and_settle(backend.create_agent(), journal, llm=KeywordLLM({}))
    assert transport.played_text == "Go on."


@use_virtual_time
async def test_confirmation_of_a_sensitive_tool_is_cancelled_on_resume():
    backend = Backend()
    agent = Agent(tools=[tool(backend.pay, sensitive=True)])
    journal = MemoryJournal()
    async with open_journaled_session(agent, PhoneTransport(), journal) as session:
        await run_text_turn(session, "Run pay.")
    _, transport = await resume_and_settle(agent, journal, llm=KeywordLLM({}))
    assert transport.played_text == "Go on."


class FailingJournal(MemoryJournal):
    """Stops storing rows at the first one that contains `trigger`."""

    def __init__(self, trigger):
        super().__init__()
        self._trigger = trigger
        self._has_failed = False

    async def append(self, call_id, entries):
        self._has_failed |= any(self._trigger in entry for entry in entries)
        if self._has_failed:
            raise OSError("the disk is full")
        return await super().append(call_id, entries)


@pytest.mark.parametrize("is_from_application", [False, True])
@pytest.mark.parametrize("first_lost_row", [b"goodbye_queued", TRANSFER_TOOL_NAME.encode()])
@use_virtual_time
async def test_transfer_runs_once_if_the_journal_fails_before_a_resume(is_from_application, first_lost_row):
    agent = Backend().create_agent()
    journal = FailingJournal(first_lost_row)
    first_transport = PhoneTransport()
    async with open_journaled_session(agent, first_transport, journal) as session:
        if is_from_application:
            session.transfer(TRANSFER_TARGET, "Connecting.")
        else:
            session.send_text("Run transfer.")
        await asyncio.sleep(SETTLE_SECONDS)
    _, second_transport = await resume_and_settle(agent, journal.take_snapshot(), llm=KeywordLLM({}))
    assert first_transport.end_attempts == ([TRANSFER_TARGET] if is_from_application else [])
    assert first_transport.end_attempts + second_transport.end_attempts == [TRANSFER_TARGET]
