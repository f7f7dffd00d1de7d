"""The known OpenAI-compatible vendors, with their URLs, API key variables and dialects."""

import os
from typing import Literal
from urllib.parse import urlsplit

from cueline.messages.base import Value

Dialect = Literal["openai", "strict", "gemini"]

OPENAI_URL = "https://api.openai.com/v1"


class Vendor(Value, frozen=True):
    """A hosted service that implements OpenAI's protocol."""

    url: str
    api_key_variables: tuple[str, ...] = ()
    """The environment variables that may hold the API key, in order of precedence."""
    dialect: Dialect = "openai"
    stt_model: str = ""
    """The default STT model, or "" if the vendor has no STT."""
    has_tts: bool = False
    """Whether the vendor has a TTS."""

    def get_api_key(self) -> str:
        """Return the API key from the environment, or "" if the vendor needs none.

        Raises:
            LookupError: None of `api_key_variables` is set.
        """
        if not self.api_key_variables:
            return ""
        for variable_name in self.api_key_variables:
            if api_key := os.environ.get(variable_name, "").strip():
                return api_key
        raise LookupError(f"Set {self.api_key_variables[0]} to your key for {urlsplit(self.url).netloc}")


VENDORS = {
    "openai": Vendor(
        OPENAI_URL, api_key_variables=("OPENAI_API_KEY",), stt_model="gpt-transcribe", has_tts=True
    ),
    "anthropic": Vendor(
        "https://api.anthropic.com/v1", api_key_variables=("ANTHROPIC_API_KEY",), dialect="strict"
    ),
    "gemini": Vendor(
        "https://generativelanguage.googleapis.com/v1beta/openai",
        api_key_variables=("GEMINI_API_KEY", "GOOGLE_API_KEY"),
        dialect="gemini",
    ),
    "groq": Vendor(
        "https://api.groq.com/openai/v1",
        api_key_variables=("GROQ_API_KEY",),
        stt_model="whisper-large-v3-turbo",
    ),
    "cerebras": Vendor(
        "https://api.cerebras.ai/v1", api_key_variables=("CEREBRAS_API_KEY",), dialect="strict"
    ),
    "ollama": Vendor("http://localhost:11434/v1", dialect="strict"),
}


def find_vendor(origin: str) -> Vendor | None:
    """Return the vendor at `origin`, which is a scheme, a host and any non-default port, or None.

    All three must match, because the vendor's API key is sent to that origin.
    """
    return next((vendor for vendor in VENDORS.values() if vendor.url.startswith(f"{origin}/")), None)
