"""Repairs UTF-16 surrogates in LLM output, so that it can be encoded as UTF-8. No I/O."""

from cueline.runtime.serialization import replace_lone_surrogates


class SurrogateDecoder:
    """Joins a surrogate pair that is split across deltas, and replaces a lone surrogate with U+FFFD."""

    def __init__(self) -> None:
        self._high_surrogate = ""

    def decode(self, delta: str) -> str:
        """Return `delta` with its surrogates repaired. A trailing high surrogate is buffered."""
        text = self._high_surrogate + delta
        self._high_surrogate = text[-1] if "\ud800" <= text[-1:] <= "\udbff" else ""
        return replace_lone_surrogates(text.removesuffix(self._high_surrogate))
