"""Model output: reasoning, tool calls written as text and parts of tags are neither spoken nor stored."""

from collections.abc import Iterator

from cueline.simulator.checker.analysis.call_analysis import CallAnalysis
from cueline.simulator.checker.analysis.text import tokenize


def check_model_output(analysis: CallAnalysis) -> Iterator[str]:
    """Yield each violation of the `model output` guarantee."""
    record = analysis.record
    if not record.is_scripted:
        return
    markup_tokens = _get_markup_only_tokens(analysis)
    if not markup_tokens:
        return
    texts_by_destination = {
        "the TTS": [synthesis.text for synthesis in record.syntheses],
        "the history": [message.content for message in record.history if message.role == "assistant"],
    }
    for destination, texts in texts_by_destination.items():
        for text in texts:
            if leaked_tokens := [token for token in tokenize(text) if token in markup_tokens]:
                yield f"{' '.join(leaked_tokens)!r}, which the LLM wrote as markup, reached {destination}"
                break


def _get_markup_only_tokens(analysis: CallAnalysis) -> set[str]:
    """Return the tokens of the LLM's output that occur in no speakable text."""
    record = analysis.record
    tokens = {token for attempt in record.requests for token in tokenize(attempt.text)}
    tokens.difference_update(token for source in analysis.speech.sources for token in source.tokens)
    if not tokens:
        return tokens
    speakable_texts = [*record.builtin_phrases, *map(analysis.speech.get_speakable_text, record.requests)]
    speakable_texts += (
        transform.output_text
        for transform in record.text_transforms
        if transform.input_text != transform.output_text
    )
    return tokens.difference(token for text in speakable_texts for token in tokenize(text))
