"""The confidence thresholds below which a Whisper model's text is treated as a hallucination."""

_MAX_NO_SPEECH_PROBABILITY = 0.6
_MIN_LOG_PROBABILITY = -2
# Text is also a hallucination if it is beyond both of these thresholds.
_SUSPECT_NO_SPEECH_PROBABILITY = 0.3
_SUSPECT_LOG_PROBABILITY = -1


def is_whisper_hallucination(*, log_probability: float, no_speech_probability: float) -> bool:
    """Return whether text with these scores describes noise. `log_probability` is the mean per token."""
    is_suspect = (
        no_speech_probability > _SUSPECT_NO_SPEECH_PROBABILITY and log_probability < _SUSPECT_LOG_PROBABILITY
    )
    return (
        is_suspect
        or no_speech_probability > _MAX_NO_SPEECH_PROBABILITY
        or log_probability < _MIN_LOG_PROBABILITY
    )
