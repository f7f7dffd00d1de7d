"""Confirmation: a tool with `confirm` runs only after the user agrees to its fully played prompt."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator

from cueline.messages.language import Language
from cueline.messages.turns import TurnAmended
from cueline.simulator.checker.analysis.call_analysis import CallAnalysis
from cueline.simulator.checker.analysis.intervals import Timeline
from cueline.simulator.checker.analysis.text import Tokens, find_tokens, get_vocabulary, tokenize
from cueline.simulator.checker.analysis.tool_calls import ToolCallKey, make_tool_call_key
from cueline.simulator.checker.record import ConfirmationPrompt, ObservedToolRun


def check_confirmation(analysis: CallAnalysis) -> Iterator[str]:
    """Yield each violation of the `confirmation` guarantee."""
    runs = [run for run in analysis.tool_calls.side_effect_runs if run.tool.confirm]
    if not (runs and analysis.record.is_scripted):
        return
    prompts_by_key = defaultdict[ToolCallKey, list[ConfirmationPrompt]](list)
    for prompt in analysis.record.confirmation_prompts:
        prompts_by_key[make_tool_call_key(prompt.tool_name, prompt.args)].append(prompt)
    amendments = analysis.index_events(TurnAmended)
    used_answers = set[tuple[float, ToolCallKey]]()
    for run in runs:
        description = f"{run.tool.name} ran at {run.start} ms with {run.args}"
        key = make_tool_call_key(run.tool.name, run.args)
        turns = analysis.user.turns.iter_backward(run.start)
        answer_ms, answer = next(turns, (0, ""))
        previous_turn_ms, _ = next(turns, (0, ""))
        prompt_tokens = _get_latest_prompt_tokens(prompts_by_key[key], run.start)
        prompt_end_times = _iter_prompt_end_times(analysis, prompt_tokens, previous_turn_ms, answer_ms)
        prompt_end_ms = max(prompt_end_times, default=None)
        answer = _apply_amendments(answer, amendments, answer_ms, run)
        if prompt_end_ms is None:
            yield f"{description}, but its confirmation prompt was not played in full before the last turn"
        elif not _is_answer_to_prompt(analysis, prompt_end_ms, answer_ms):
            yield f"{description}, but the last turn was not an answer to its confirmation prompt"
        elif not is_agreement(answer, analysis.settings.language):
            yield f"{description}, but the caller's answer was {answer!r}"
        elif (answer_ms, key) in used_answers:
            yield f"{description}, but an earlier run had already used the confirmation"
        used_answers.add((answer_ms, key))


def _get_latest_prompt_tokens(prompts: list[ConfirmationPrompt], time_ms: int) -> Tokens:
    prompt_count = bisect_right(prompts, time_ms, key=lambda prompt: prompt.time_ms)
    return tokenize(prompts[prompt_count - 1].text) if prompt_count else ()


def _iter_prompt_end_times(
    analysis: CallAnalysis, prompt_tokens: Tokens, start_ms: int, end_ms: int
) -> Iterator[float]:
    """Match by text alone, as the caller does. The question that may follow the prompt is not required."""
    played_tokens: Tokens = ()
    for clause in analysis.speech.clauses.iter_between(start_ms, end_ms):
        last_word = clause.words[-1]
        if last_word.is_complete and last_word.ends_synthesis and clause.source:
            played_tokens += tokenize(clause.text)
            ends_prompt = prompt_tokens and played_tokens[-len(prompt_tokens) :] == prompt_tokens
            if ends_prompt and last_word.actual_end_ms <= end_ms:
                yield last_word.actual_end_ms


def _is_answer_to_prompt(analysis: CallAnalysis, prompt_end_ms: float, answer_ms: int) -> bool:
    transcripts = [
        transcript
        for transcript in analysis.transcripts.timeline.iter_near(prompt_end_ms, answer_ms)
        if transcript.time_ms <= answer_ms
    ]
    if not transcripts:
        return analysis.user.input_times.has_near(prompt_end_ms, answer_ms)
    answer_start_ms = transcripts[0].speech.start_ms
    intervening_sources = analysis.speech.played_sources.iter_between(prompt_end_ms, answer_start_ms)
    if any(not source.is_verbatim and source.end_ms < answer_start_ms for source in intervening_sources):
        return False
    return any(
        transcript.speech.end_ms >= prompt_end_ms
        or transcript.speech.end_ms == transcript.speech.start_ms
        or analysis.transcripts.get_utterance(transcript).is_delayed
        for transcript in transcripts
    )


def _apply_amendments(
    answer: str, amendments: Timeline[tuple[int, TurnAmended]], answer_ms: int, run: ObservedToolRun
) -> str:
    """Return the text that the turn had when `run` started."""
    latest_turn_id = -math.inf
    for time_ms, amendment in amendments.iter_between(answer_ms, run.start):
        is_same_turn = amendment.needs_new_reply or tokenize(amendment.text) == tokenize(answer)
        if time_ms < run.start and is_same_turn and amendment.turn >= latest_turn_id:
            answer = amendment.text
            latest_turn_id = amendment.turn
    return answer


def is_agreement(text: str, language: Language) -> bool:
    """Return whether `text` confirms a tool call, as docs/tools.md defines that.

    It must start with an agreement, and contain no question, objection or reservation. An assent such as
    "okay" counts only on its own.
    """
    tokens = tokenize(text)

    def find_first_phrase(phrases: tuple[str, ...]) -> int | None:
        indexes = (find_tokens(tokenize(phrase), tokens) for phrase in phrases)
        return min((index for index in indexes if index is not None), default=None)

    if "?" in text or find_first_phrase(language.objections + language.reservations) is not None:
        return False
    neutral_tokens = get_vocabulary(language.assents + language.backchannels)
    agreement_index = find_first_phrase(language.agreements)
    if agreement_index is not None:
        return neutral_tokens.issuperset(tokens[:agreement_index])
    return find_first_phrase(language.assents) is not None and neutral_tokens.issuperset(tokens)
