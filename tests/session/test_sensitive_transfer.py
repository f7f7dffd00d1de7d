"""A failed transfer does not disclose a destination that a sensitive tool returned."""

import asyncio

import pytest

from cueline import Agent, ToolError, Transfer, tool
from cueline.events import ErrorOccurred
from cueline.simulator.fakes import KeywordLLM, build_tool_call
from tests.support.clinic import MemoryJournal, read_events
from tests.support.control_flows import TRANSFER_TARGET, PhoneTransport, create_session
from tests.support.manual_session import use_virtual_time

SETTLE_SECONDS = 10


class FailingTransport(PhoneTransport):
    def __init__(self, error_type):
        super().__init__()
        self._error_type = error_type

    async def transfer(self, to):
        raise self._error_type(f"cannot dial {to}")


@tool(repeatable=True, sensitive=True)
async def transfer():
    return Transfer(TRANSFER_TARGET, "Connecting.")


async def run_failed_transfer(error_type, **options):
    async with create_session(Agent(tools=[transfer]), FailingTransport(error_type), **options) as session:
        session.send_text("Run transfer.")
        await asyncio.sleep(SETTLE_SECONDS)
    return session


@pytest.mark.parametrize("error_type", [ToolError, RuntimeError])
@use_virtual_time
async def test_transport_error_is_redacted_from_journal_trace_events_and_log(error_type, tmp_path, log):
    journal = MemoryJournal()
    session = await run_failed_transfer(error_type, journal=journal, trace=tmp_path)
    assert await read_events(session, ErrorOccurred) == [ErrorOccurred("transport", "[withheld]")]
    assert TRANSFER_TARGET.encode() not in b"".join(journal.rows)
    assert TRANSFER_TARGET not in session.trace_path.read_text()
    assert TRANSFER_TARGET not in "".join(log)


@use_virtual_time
async def test_model_reads_the_reason_for_a_refused_transfer():
    requests = []

    class RecordingLLM(KeywordLLM):
        def get_response(self, request):
            requests.append(request)
            return super().get_response(request)

    await run_failed_transfer(ToolError, llm=RecordingLLM({"Run transfer.": build_tool_call("transfer")}))
    assert any(f"cannot dial {TRANSFER_TARGET}" in message.content for message in requests[-1].messages)
