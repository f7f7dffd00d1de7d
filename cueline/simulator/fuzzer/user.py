"""Generates the caller's utterances and the application's calls of session methods."""

from cueline.messages.language import Language
from cueline.simulator.fuzzer.rng import SeededRandom
from cueline.simulator.fuzzer.transcripts import MAX_FINAL_DELAY_MS
from cueline.simulator.scenario import ApplicationAction, Utterance

TOPICS = ("tuesday", "friday", "parking", "prices", "wrong")
"""The keywords in the caller's last turn by which the scripted LLM selects a rule."""
_UTTERANCE_TEMPLATES = (
    "{}.",
    "{} please.",
    "What about {}?",
    "No, {}.",
    "{} and",
    "Yes, but {}",
    "Let me have {} then.",
)
_UTTERANCE_KINDS = (*["speech"] * 5, "noise", "noise", "backchannel", "backchannel")
_GAP_RANGES_MS = ((20, 800), (400, 1600), (800, 3000), (1000, 7000))


def generate_utterances(rng: SeededRandom, language: Language) -> tuple[Utterance, ...]:
    """Return one to six utterances, backchannels or noises, in order."""
    utterances: list[Utterance] = []
    has_unreliable_stt = rng.draw_bool(0.5)
    start_ms = rng.draw_ms(0, 1500)
    for index in range(rng.draw_one_of(1, 2, 2, 3, 3, 4, 5, 6)):
        kind = "speech" if index == 0 and rng.draw_bool(0.9) else rng.choice(_UTTERANCE_KINDS)
        if kind == "noise":
            utterance = _generate_noise(rng, start_ms)
        else:
            backchannel = rng.choice(language.backchannels or ("mm",))
            text = _generate_text(rng) if kind == "speech" else f"{backchannel.capitalize()}."
            if has_unreliable_stt:
                utterance = _generate_unreliable_utterance(rng, start_ms, text)
            else:
                utterance = Utterance(at=start_ms, says=text)
        utterances.append(utterance)
        start_ms = utterance.end_ms + rng.draw_ms(*rng.choice(_GAP_RANGES_MS))
    return tuple(utterances)


def _generate_noise(rng: SeededRandom, start_ms: int) -> Utterance:
    duration_ms = rng.draw_one_of(40, 120, 300, 300, 1200, 2600)
    return Utterance(at=start_ms, says="", lasts=duration_ms, final_after=rng.draw_one_of(150, 150, "never"))


def _generate_text(rng: SeededRandom) -> str:
    return rng.choice(_UTTERANCE_TEMPLATES).format(rng.choice(TOPICS)).capitalize()


def _generate_unreliable_utterance(rng: SeededRandom, start_ms: int, text: str) -> Utterance:
    """Return an utterance whose audio may be missing, and whose transcripts may be wrong, late or missing."""
    return Utterance(
        at=start_ms,
        says=text,
        lasts=rng.draw_optional(0.05, 0),
        interim=rng.draw_optional(0.25, _generate_text(rng)),
        interim_after=rng.draw_one_of(100, 100, 100, 100, 400, "never"),
        final_after=rng.draw_one_of(
            150, 150, 0, rng.draw_ms(200, 1500), rng.draw_ms(1500, MAX_FINAL_DELAY_MS), "never"
        ),
    )


def generate_actions(rng: SeededRandom, max_time_ms: int) -> tuple[ApplicationAction, ...]:
    """Return up to three application actions, each no later than `max_time_ms`."""
    action_count = rng.draw_one_of(0, 0, 0, 1, 1, 2, 3)
    return tuple(_generate_action(rng, rng.draw_ms(0, max_time_ms), index) for index in range(action_count))


def _generate_action(rng: SeededRandom, time_ms: int, index: int) -> ApplicationAction:
    return rng.draw_one_of(
        ApplicationAction(at=time_ms, interrupt=True),
        ApplicationAction(at=time_ms, interrupt=True),
        ApplicationAction(at=time_ms, say=f"News{index} first{index}. More{index} now{index}."),
        ApplicationAction(at=time_ms, say=f"Notice{index} here{index}.", interruptible=False),
        ApplicationAction(at=time_ms, reply="Ask if they are still there."),
        ApplicationAction(at=time_ms, text=f"Typed {rng.choice(TOPICS)}."),
        ApplicationAction(at=time_ms, wait_for_answer=rng.draw_one_of(0, 1000, 4000)),
        ApplicationAction(at=time_ms, close=True)
        if rng.draw_bool(0.3)
        else ApplicationAction(at=time_ms, reply=""),
    )
