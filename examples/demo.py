"""Runs a call with the clinic on real local models: `python -m cueline.examples.demo`.

The caller is a second Piper voice. It responds to the agent's played text, and waits while the agent is busy.
"""

import argparse
import asyncio
import re
import sys
import tempfile
from pathlib import Path

from cueline import ENGLISH, Session
from cueline.adapters.file import FileTransport, resample_to_caller_rate
from cueline.console import ConsoleReporter, run_with_error_reporting, start_logging
from cueline.examples.clinic import Clinic
from cueline.providers.llama import LocalLLM
from cueline.providers.piper import Piper
from cueline.providers.whisper import Whisper

BOOKING_DELAY_S = 6
IDLE_TIMEOUT_MS = 45_000  # The session also counts as idle until the STT has produced the first word.
RESPONSE_DELAY_MS = 600
POLL_INTERVAL_S = 0.05
MAX_ATTEMPTS = 3
TIME_PATTERN = r"\b\d\d?(?::00)? ?[ap]\.?m\b"

BACKCHANNEL = "Okay, thanks."
INTERRUPTION = "Sorry, is the parking free?"


class ScriptedCaller:
    """Speaks a fixed script into a `FileTransport`, and waits for each expected reply."""

    def __init__(self, transport: FileTransport, tts: Piper) -> None:
        self._transport = transport
        self._tts = tts
        self._audio_by_text: dict[str, bytes] = {}
        self._last_text = ""
        self._last_speech_start_ms = 0

    async def load(self) -> None:
        """Synthesize the phrases whose timing matters, so that a slow CPU cannot delay them."""
        for text in (BACKCHANNEL, INTERRUPTION):
            await self._synthesize(text)

    async def run_script(self, session: Session) -> None:
        """Book an appointment, backchannel during the booking, and then interrupt an answer."""
        await self._wait_for_reply(session, r"\?")
        await self._say("Hello, what times are free on Tuesday?")
        offer = await self._wait_for_reply(session, TIME_PATTERN)
        offered_times = re.findall(TIME_PATTERN, offer, re.IGNORECASE)
        await self._say(f"Please book Tuesday at {offered_times[-1]}. My name is Alex Morgan.")
        for _ in range(MAX_ATTEMPTS):
            reply = await self._wait_for_reply(session, r"I'm booking|You're booked|\?")
            if re.search(r"I'm booking|You're booked", reply):
                break
            await self._say("Yes, please book it.")
        if "You're booked" not in reply:
            await self._say(BACKCHANNEL)
            await self._wait_for_reply(session, r"You're booked")
        await self._say("What are your opening hours?")
        await self._wait_for_reply(session, r"\b(open|hours)\b", interrupt=True)
        await self._say(INTERRUPTION)
        await self._wait_for_reply(session, r"\b(parking|free|yes)\b")

    async def _synthesize(self, text: str) -> bytes:
        if text not in self._audio_by_text:
            chunks = [
                resample_to_caller_rate(speech.pcm, speech.sample_rate)
                async for speech in self._tts.synthesize(text)
            ]
            self._audio_by_text[text] = b"".join(chunks)
        return self._audio_by_text[text]

    async def _say(self, text: str) -> None:
        self._transport.queue_caller_audio(await self._synthesize(text))
        self._last_text = text
        self._last_speech_start_ms = self._transport.now()

    async def _wait_for_reply(self, session: Session, pattern: str, *, interrupt: bool = False) -> str:
        """Return the played text once it matches `pattern` and, unless `interrupt` is set, has ended.

        Only time in which the agent is idle counts toward `IDLE_TIMEOUT_MS`.
        """
        transport = self._transport
        last_busy_ms = transport.now()
        repeat_count = 0
        while transport.now() < last_busy_ms + IDLE_TIMEOUT_MS:
            await asyncio.sleep(POLL_INTERVAL_S)
            if session.state != "idle":
                last_busy_ms = transport.now()
            reply = self._get_played_text()
            is_silent = transport.now() > transport.playout_end_ms + RESPONSE_DELAY_MS
            has_ended = is_silent and session.state in ("idle", "working")
            if reply.endswith(ENGLISH.please_repeat):
                if has_ended and repeat_count < MAX_ATTEMPTS:
                    repeat_count += 1
                    await self._say(self._last_text)
            elif re.search(pattern, reply, re.IGNORECASE) and (has_ended or interrupt):
                return reply
        raise TimeoutError(f"the agent was idle for {IDLE_TIMEOUT_MS} ms without saying {pattern!r}")

    def _get_played_text(self) -> str:
        """Return the complete words that have played since the caller last began to speak."""
        start_ms = self._last_speech_start_ms
        end_ms = self._transport.now()
        played_words = (word for word in self._transport.played_words if start_ms < word.end <= end_ms)
        return " ".join(word.word for word in played_words if not word.cut)


async def run_demo(clinic: Clinic, transport: FileTransport) -> None:
    """Run the scripted call on `transport`, and print the conversation."""
    print("Loading the models. The first run downloads and converts them.", file=sys.stderr)
    caller = ScriptedCaller(transport, Piper("en_US-john-medium", variation=0))
    await caller.load()
    agent = clinic.receptionist()
    async with Session(agent, transport, stt=Whisper(), llm=LocalLLM(), tts=Piper()) as session:
        script_task = asyncio.create_task(caller.run_script(session))
        script_task.add_done_callback(lambda _: session.close())
        reporter = ConsoleReporter(sys.stdout)
        async for event in session.events():
            reporter.print_event(transport.now(), event)
        await script_task


def main() -> int:
    """Run the demo. Return 0 if it stored exactly one booking and reported it exactly once."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("demo.wav"))
    output_path = parser.parse_args().out
    transport = FileTransport()
    with tempfile.TemporaryDirectory() as database_directory:
        clinic = Clinic(Path(database_directory) / "clinic.db", BOOKING_DELAY_S)
        try:
            asyncio.run(run_demo(clinic, transport))
        finally:
            transport.save(output_path)
        rows = clinic.get_appointments()
    played_words = [word.word.strip(",.!").lower() for word in transport.played_words if not word.cut]
    report_count = played_words.count("booked")
    print(f"\nThe call is in {output_path}, with the caller on the left and the agent on the right.")
    print(f"Rows in the database: {rows}")
    print(f"Confirmations heard: {report_count}")
    return 0 if len(rows) == report_count == 1 else 1


if __name__ == "__main__":
    start_logging(verbose=False)
    sys.exit(run_with_error_reporting(main))
