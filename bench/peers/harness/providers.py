"""The scripted STT, LLM and TTS of one session. A driver only adapts them to its runtime's types."""

import asyncio
import re
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Literal, NamedTuple

from bench.peers.harness.script import (
    FRAME_SECONDS,
    SECONDS_PER_CHARACTER,
    Latencies,
    ScriptedTool,
    TimedUtterance,
    Utterance,
    count_frames,
    normalize_text,
)
from bench.peers.harness.transport import AGENT_SAMPLE_RATE, BYTES_PER_SAMPLE

INSTRUCTIONS = "You answer the phone for a small business. Keep your replies short."
TOOL_ARGUMENTS = '{"request": "as the caller asked"}'
TOOL_RESULT = "reference 7731"
OPENERS = ("Right.", "Alright.", "Got it.")
# No correct answer starts with the same word as one of these, so the first clause identifies a reply.
PREMATURE_ANSWER = "Carry on, I am listening. Tell me a little more about that."
MISRECOGNITION_ANSWER = "Unusual, but let me think. Could you tell me a little more?"
TOOL_PENDING_ANSWER = "Working on it."

_INTERIM_INTERVAL_FRAMES = count_frames(0.2)
_SAMPLES_PER_CHUNK = AGENT_SAMPLE_RATE // 10
_TOKEN_PATTERN = re.compile(r"\s*\S+")
_TOOL_RUNNING_PATTERN = re.compile("progress|running", re.IGNORECASE)


class HarnessTranscript(NamedTuple):
    """One result of `HarnessSTT`."""

    text: str
    kind: Literal["interim", "last interim", "final"]


class HarnessSTT:
    """Transcribes the frames that it receives, so audio that is forwarded late has late transcripts."""

    def __init__(self, timeline: Sequence[TimedUtterance]) -> None:
        self._timeline = timeline
        self._transcript_queue = asyncio.Queue[HarnessTranscript]()
        self._current_utterance: Utterance | None = None
        self._speech_frame_count = 0

    def push_frame(self, frame: bytes | memoryview) -> None:
        """Process a frame, whose first byte is the number of its utterance, or 0 for silence."""
        utterance_number = frame[0]
        if utterance_number:
            self._process_speech_frame(self._timeline[utterance_number - 1].utterance)
        elif self._current_utterance:
            self._finish_utterance(self._current_utterance)

    async def read_transcripts(self) -> AsyncIterator[HarnessTranscript]:
        """Yield each transcript when it is due."""
        while True:
            yield await self._transcript_queue.get()

    def _process_speech_frame(self, utterance: Utterance) -> None:
        self._current_utterance = utterance
        self._speech_frame_count += 1
        frame_count = self._speech_frame_count
        if frame_count % _INTERIM_INTERVAL_FRAMES == 0 and frame_count < utterance.frame_count:
            words = normalize_text(utterance.text).split()
            completed_words = words[: len(words) * frame_count // utterance.frame_count]
            if completed_words:
                interim = HarnessTranscript(" ".join(completed_words), "interim")
                self._schedule_transcript(interim, utterance.latencies.interim_seconds)

    def _finish_utterance(self, utterance: Utterance) -> None:
        self._current_utterance = None
        self._speech_frame_count = 0
        last_interim_text = utterance.misrecognized_text or normalize_text(utterance.text)
        last_interim = HarnessTranscript(last_interim_text, "last interim")
        final = HarnessTranscript(utterance.text, "final")
        # The utterance ended one frame ago, at the start of this silent frame.
        self._schedule_transcript(last_interim, utterance.latencies.interim_seconds - FRAME_SECONDS)
        self._schedule_transcript(final, utterance.latencies.final_seconds - FRAME_SECONDS)

    def _schedule_transcript(self, transcript: HarnessTranscript, delay_seconds: float) -> None:
        asyncio.get_running_loop().call_later(delay_seconds, self._transcript_queue.put_nowait, transcript)


class HarnessLLM:
    """An LLM whose response depends only on the request. It counts requests and tokens."""

    def __init__(self, timeline: Sequence[TimedUtterance], get_latencies: Callable[[], Latencies]) -> None:
        self._timeline = timeline
        self._get_latencies = get_latencies
        self.request_count = 0
        self.token_count = 0

    async def generate(
        self, user_text: str, tool_outputs: Sequence[str], *, allows_tool_calls: bool = True
    ) -> AsyncIterator[str | ScriptedTool]:
        """Stream the result of `get_response`: one token per word, or a single tool call."""
        get_loop_time = asyncio.get_running_loop().time
        latencies = self._get_latencies()
        first_token_time = get_loop_time() + latencies.first_token_seconds
        self.request_count += 1
        response = self.get_response(user_text, tool_outputs, allows_tool_calls=allows_tool_calls)
        tokens: Sequence[str | ScriptedTool] = (
            _TOKEN_PATTERN.findall(response) if isinstance(response, str) else [response]
        )
        for index, token in enumerate(tokens):
            await _sleep_if_positive(
                first_token_time + index * latencies.next_token_seconds - get_loop_time()
            )
            self.token_count += 1
            yield token

    def get_response(
        self, user_text: str, tool_outputs: Sequence[str], *, allows_tool_calls: bool
    ) -> str | ScriptedTool:
        """Return the text, or the tool to call, for the utterance that `user_text` ends with."""
        normalized_text = normalize_text(user_text)
        for timed_utterance in self._timeline:
            utterance = timed_utterance.utterance
            if normalized_text.endswith(normalize_text(utterance.text)):
                answer = utterance.answer
            elif utterance.misrecognized_text and normalized_text.endswith(utterance.misrecognized_text):
                answer = MISRECOGNITION_ANSWER
            else:
                continue
            if utterance.tool is None or any(TOOL_RESULT in output for output in tool_outputs):
                return answer
            is_tool_running = bool(tool_outputs and _TOOL_RUNNING_PATTERN.search(tool_outputs[-1]))
            return utterance.tool if allows_tool_calls and not is_tool_running else TOOL_PENDING_ANSWER
        return PREMATURE_ANSWER


class LabelRegistry:
    """Assigns a number to each synthesized text. It spans sessions, as a runtime's phrase cache may."""

    def __init__(self) -> None:
        self.texts = [""]
        """The text of each label. Label 0 is silence."""
        self._labels_by_text: dict[str, int] = {}

    def get_label(self, text: str) -> int:
        """Return the label of `text`, assigning a new one if necessary."""
        if text not in self._labels_by_text:
            self._labels_by_text[text] = len(self.texts)
            self.texts.append(text)
        return self._labels_by_text[text]


LABELS = LabelRegistry()


def render_audio_chunks(text: str) -> list[bytes]:
    """Return the audio of `text`. Every sample is the text's label, by which the speaker identifies it."""
    sample, chunk_sizes = _plan_chunks(text)
    return [sample * sample_count for sample_count in chunk_sizes]


def count_billed_characters(text: str) -> int:
    """Count the characters of `text` without whitespace, which runtimes pass to the TTS differently."""
    return len("".join(text.split()))


class HarnessTTS:
    """A TTS that accepts a whole clause or sentence per request. It counts billed characters."""

    def __init__(self, get_latencies: Callable[[], Latencies]) -> None:
        self._get_latencies = get_latencies
        self.character_count = 0

    async def synthesize(self, text: str) -> AsyncIterator[bytes]:
        """Stream the audio of `render_audio_chunks` at the current utterance's synthesis speed."""
        get_loop_time = asyncio.get_running_loop().time
        latencies = self._get_latencies()
        chunk_time = get_loop_time() + latencies.first_audio_seconds
        self.character_count += count_billed_characters(text)
        sample, chunk_sizes = _plan_chunks(text)
        for sample_count in chunk_sizes:
            await _sleep_if_positive(chunk_time - get_loop_time())
            yield sample * sample_count
            chunk_time += sample_count / AGENT_SAMPLE_RATE / latencies.synthesis_speed


def _plan_chunks(text: str) -> tuple[bytes, list[int]]:
    """Return the sample that encodes the label of `text`, and the number of samples in each chunk."""
    text = text.strip()
    sample_count = round(len(text) * SECONDS_PER_CHARACTER * AGENT_SAMPLE_RATE)
    offsets = range(0, sample_count, _SAMPLES_PER_CHUNK)
    chunk_sizes = [min(_SAMPLES_PER_CHUNK, sample_count - offset) for offset in offsets]
    return LABELS.get_label(text).to_bytes(BYTES_PER_SAMPLE, "little"), chunk_sizes


async def _sleep_if_positive(seconds: float) -> None:
    if seconds > 0:  # Overdue output would already be buffered, so it must not cost a loop iteration.
        await asyncio.sleep(seconds)
