"""Generates how the STT and the transport deliver a scenario's utterances."""

import math
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from cueline.simulator.fuzzer.rng import SeededRandom
from cueline.simulator.scenario import WORD_DURATION_MS, Resend, Scenario, Utterance

MAX_FINAL_DELAY_MS = 5000


def vary_delivery(rng: SeededRandom, scenario: Scenario) -> Scenario:
    """Apply one STT's latency, interims and resent finals, and the transport's muting, to every utterance."""
    utterances: Sequence[Utterance] = scenario.caller
    if rng.draw_bool(0.2):
        utterances = _delay_transcripts(rng, utterances)
    if rng.draw_bool(0.12):
        utterances = [replace(utterance, interim_after="never") for utterance in utterances]
    if rng.draw_bool(0.12):
        utterances = [
            replace(
                utterance, mutes=utterance.end_ms - utterance.at >= WORD_DURATION_MS and rng.draw_bool(0.6)
            )
            for utterance in utterances
        ]
    if not (scenario.segments and rng.draw_bool(0.15)):  # only segment numbers let finals arrive out of order
        utterances = [*_order_finals(utterances)]
    if rng.draw_bool(0.12 if scenario.segments else 0.3):
        utterances = [*_resend_finals(rng, utterances, has_segments=scenario.segments)]
    has_stt_fault = any(fault.component == "stt" for fault in scenario.fault)
    return replace(scenario, caller=tuple(utterances), fallback_stt=has_stt_fault and rng.draw_bool(0.5))


def _delay_transcripts(rng: SeededRandom, utterances: Sequence[Utterance]) -> list[Utterance]:
    max_delay_ms = rng.draw_one_of(1200, 2500, MAX_FINAL_DELAY_MS)
    interim_delay_ms = rng.draw_one_of(100, 100, rng.draw_ms(200, max_delay_ms // 2))
    delayed_utterances = []
    for utterance in utterances:
        if utterance.interim_after != "never":
            utterance = replace(utterance, interim_after=interim_delay_ms)
        if utterance.final_after != "never":
            utterance = replace(utterance, final_after=rng.draw_ms(max_delay_ms // 2, max_delay_ms))
        delayed_utterances.append(utterance)
    return delayed_utterances


def _order_finals(utterances: Sequence[Utterance]) -> Iterator[Utterance]:
    """Delay each final until the final of the previous utterance has been delivered."""
    previous_final_ms = 0
    for utterance in utterances:
        if utterance.final_after == "never":
            yield utterance
        else:
            previous_final_ms = max(previous_final_ms, utterance.end_ms + utterance.final_after)
            yield replace(utterance, final_after=previous_final_ms - utterance.end_ms)


def _resend_finals(
    rng: SeededRandom, utterances: Sequence[Utterance], *, has_segments: bool
) -> Iterator[Utterance]:
    """After the next utterance starts, only a segment number distinguishes a resent final from speech."""
    consecutive_final_count = 0
    for index, utterance in enumerate(utterances):
        if not utterance.says or utterance.final_after == "never":
            consecutive_final_count = 0
            yield utterance
            continue
        consecutive_final_count += 1
        resend = Resend(
            after=rng.draw_one_of(0, 60, rng.draw_ms(100, 1000), rng.draw_ms(1000, 4000)),
            utterances=min(consecutive_final_count, rng.draw_one_of(1, 2, 3)),
            new_segment=has_segments and rng.draw_bool(0.5),
        )
        next_start_ms = utterances[index + 1].at if index + 1 < len(utterances) else math.inf
        is_before_next = utterance.end_ms + utterance.final_after + resend.after < next_start_ms
        is_identifiable = is_before_next or (has_segments and not resend.new_segment)
        yield replace(utterance, resend=resend) if is_identifiable and rng.draw_bool(0.7) else utterance
