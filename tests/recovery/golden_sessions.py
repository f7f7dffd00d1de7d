"""The sessions that the golden files record.

`python -m tests.recovery.golden_sessions` writes the files of the current format version. It never overwrites
a file: users have journals and traces in every released format, so the golden files must not change.
"""

import asyncio
import json
import shutil
import tempfile

from cueline import Agent, Session, Speech, SQLiteJournal, ToolCall, ToolContext, tool
from cueline.journal import read_call
from cueline.simulator import run_virtual

CALL_ID = "golden"
_STUCK_TOOL_SECONDS = 3600

# The released code can also run this module, so it uses only the public interface.
_FIRST_SESSION_TURNS = [
    'pay {"card": "4242"}',
    'book {"day": "Tuesday"}',
    'book {"day": "Tuesday", "again": true}',
    'remind {"day": "Tuesday"}',
    'refer {"clinic": "Zürich"}',
]
_RESUMED_SESSION_TURNS = [
    'book {"day": "Tuesday"}',
    'book {"day": "Tuesday", "again": true}',
    'book {"day": "Friday"}',
    'remind {"day": "Tuesday"}',
    'refer {"clinic": "Zürich"}',
    'refer {"clinic": "Zürich", "again": true}',
    'pay {"card": "4242", "again": true}',
]


class _CommandLLM:
    """Turns the user's text `NAME ARGUMENTS` into that tool call."""

    async def generate(self, request):
        last_message = [message for message in request.messages if message.role != "system"][-1]
        if last_message.role == "user" and request.may_call:
            yield ToolCall(*last_message.content.split(" ", 1))
        else:
            yield "Done."


class _SilentMedia:
    """A transport, VAD, STT and TTS that produce only silence."""

    async def listen(self):
        yield await asyncio.Future()

    def play(self, speech):
        pass

    def clear(self):
        pass

    def open(self):
        return self

    def is_speech(self, frame):
        return False

    def push(self, frame, voiced):
        pass

    async def transcripts(self):
        yield await asyncio.Future()

    async def synthesize(self, text):
        yield Speech(bytes(3200), 16_000)


async def _run_session(journal_path, turns, *, is_referral_stuck, trace_path=None):
    """Return the tool name and the idempotency key of each execution."""
    executions = []

    @tool(sensitive=True)
    async def pay(ctx: ToolContext, card: str) -> str:
        executions.append(["pay", ctx.idempotency_key])
        return "Paid."

    @tool
    async def book(ctx: ToolContext, day: str) -> str:
        executions.append(["book", ctx.idempotency_key])
        return f"Booked {day}."

    @tool(repeatable=True)
    async def remind(ctx: ToolContext, day: str) -> str:
        executions.append(["remind", ctx.idempotency_key])
        return "Sent."

    @tool
    async def refer(ctx: ToolContext, clinic: str) -> str:
        executions.append(["refer", ctx.idempotency_key])
        if is_referral_stuck:
            await asyncio.sleep(_STUCK_TOOL_SECONDS)
        return "Referred."

    media = _SilentMedia()
    agent = Agent(greeting="Hello.", tools=[pay, book, remind, refer])
    providers = {"stt": media, "llm": _CommandLLM(), "tts": media, "vad": media}
    async with Session(
        agent, media, **providers, journal=journal_path, call_id=CALL_ID, trace=trace_path
    ) as session:
        for text in turns:
            await asyncio.sleep(5)
            session.send_text(text)
        await asyncio.sleep(5)
    return executions


async def run_first_session(journal_path, trace_path=None):
    """Run writes that complete, and close the session while the last one is still running."""
    return await _run_session(
        journal_path, _FIRST_SESSION_TURNS, is_referral_stuck=True, trace_path=trace_path
    )


async def run_resumed_session(journal_path):
    """Request the writes of the first session again, with and without `again`."""
    return await _run_session(journal_path, _RESUMED_SESSION_TURNS, is_referral_stuck=False)


async def write_golden_files(output_directory):
    """Write a journal, its trace and its expected results into `output_directory`, which must not exist."""
    output_directory.mkdir()
    journal_path = output_directory / "journal.sqlite"
    expected = {"first_session": await run_first_session(journal_path, output_directory / "trace.jsonl")}
    with tempfile.TemporaryDirectory() as temporary_directory:
        journal = SQLiteJournal(shutil.copy(journal_path, temporary_directory))
        stored_call = await read_call(journal, CALL_ID)
        await journal.close()
        expected["history"] = [message.to_openai() for message in stored_call.history]
        expected["resumed_session"] = await run_resumed_session(journal.path)
    (output_directory / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    from cueline.journal.format import FORMAT_VERSION
    from tests.support.paths import GOLDEN_DIRECTORY

    run_virtual(write_golden_files(GOLDEN_DIRECTORY / f"writes-{FORMAT_VERSION}"))
