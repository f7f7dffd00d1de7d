"""Selects a command's providers: from its options, else from the agent file, else the local defaults."""

import argparse
import re
from pathlib import Path
from typing import Any

from cueline.actors.protocols import LLM, STT, TTS
from cueline.agent_file import AgentFile
from cueline.extras import require_extra
from cueline.providers.vendors import VENDORS

_SERVICES_BY_PROVIDER_TYPE = {
    "stt": [name for name, vendor in VENDORS.items() if vendor.stt_model],
    "llm": list(VENDORS),
    "tts": [name for name, vendor in VENDORS.items() if vendor.has_tts],
}
_SERVICE_PREFIX = re.compile(r"[\w.-]{2,}:")  # a one-letter prefix is a Windows drive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add `--stt`, `--llm`, `--tts` and their `-url` options to `parser`."""
    group = parser.add_argument_group("providers", "Repeat --stt, --llm or --tts to add fallbacks.")
    for provider_type, aliases, metavar, hosted_syntax, local_help in (
        ("stt", (), "MODEL", "SERVICE[:MODEL]", "a Whisper model's hub name or directory"),
        ("llm", (), "MODEL", "SERVICE:MODEL", "a hub name, a directory or a .gguf file"),
        ("tts", ("--voice",), "VOICE", "SERVICE[:[MODEL:]VOICE]", "a Piper voice's name or path"),
    ):
        option = f"--{provider_type}"
        help_text = f"{hosted_syntax} ({_format_services(provider_type)}), or {local_help}"
        group.add_argument(option, *aliases, action="append", metavar=metavar, help=help_text)
        group.add_argument(
            f"{option}-url", metavar="URL", help=f"an OpenAI-compatible server; {option} names its model"
        )


def create_providers(args: argparse.Namespace, agent_file: AgentFile, language_code: str) -> dict[str, Any]:
    """Return the provider keyword arguments for a `Session`.

    Raises:
        ValueError: An option is malformed, or names an unknown service.
        LookupError: The API key of a selected service is not set.
    """
    providers = dict(agent_file.providers)
    for provider_type in _SERVICES_BY_PROVIDER_TYPE:
        option = f"--{provider_type}"
        specs = getattr(args, provider_type)
        base_url = getattr(args, f"{provider_type}_url")
        if base_url and not specs:
            raise ValueError(f"{option}-url needs {option}, the name of a model on that server")
        if base_url and not base_url.startswith(("http://", "https://")):
            raise ValueError(f"{option}-url must start with http:// or https://")
        if specs or provider_type not in providers:
            instances = [
                _create_provider(provider_type, spec, base_url, language_code) for spec in specs or [""]
            ]
            providers[provider_type] = instances if len(instances) > 1 else instances[0]
    return providers


def _create_provider(
    provider_type: str, spec: str, base_url: str | None, language_code: str
) -> STT | LLM | TTS:
    """`spec` is one value of `--stt`, `--llm` or `--tts`. An empty one selects the local default."""
    if base_url:
        # Parsing `spec` as a service here would send the session's data to a host other than `base_url`.
        return _create_hosted_provider(provider_type, spec, base_url, language_code)
    service, separator, model = spec.partition(":")
    if service in _SERVICES_BY_PROVIDER_TYPE[provider_type] and (separator or not Path(spec).exists()):
        vendor = VENDORS[service]
        if provider_type == "llm" and not model:
            raise ValueError(f"--llm {spec} needs a model, as in {service}:MODEL")
        vendor.get_api_key()  # raises if the API key is missing, before any model loads
        if provider_type == "stt" and not model:
            model = vendor.stt_model
        return _create_hosted_provider(provider_type, model, vendor.url, language_code)
    if (service in VENDORS or _SERVICE_PREFIX.match(spec)) and not Path(spec).exists():
        services_text = _format_services(provider_type)
        raise ValueError(
            f"--{provider_type} {spec} names no file and none of the services {services_text}."
            f" For another server, add --{provider_type}-url"
        )
    return _create_local_provider(provider_type, spec, language_code)


def _create_hosted_provider(
    provider_type: str, spec: str, base_url: str, language_code: str
) -> STT | LLM | TTS:
    if provider_type == "stt":
        from cueline.providers.openai_stt import OpenAISTT

        return OpenAISTT(spec, base_url, language=language_code)
    if provider_type == "llm":
        from cueline.providers.openai_chat import OpenAIChat

        return OpenAIChat(spec, base_url)
    from cueline.providers.openai_tts import DEFAULT_MODEL, DEFAULT_VOICE, OpenAITTS

    model, _, voice = spec.rpartition(":")
    return OpenAITTS(voice or DEFAULT_VOICE, model or DEFAULT_MODEL, base_url)


def _create_local_provider(provider_type: str, spec: str, language_code: str) -> STT | LLM | TTS:
    with require_extra("local"):
        if provider_type == "stt":
            from cueline.providers.whisper import Whisper

            return Whisper(spec or None, language_code)
        if provider_type == "llm":
            from cueline.providers.llama import LocalLLM

            return LocalLLM(spec) if spec else LocalLLM()
        from cueline.providers.piper import Piper

        return Piper(spec) if spec else Piper()


def _format_services(provider_type: str) -> str:
    return ", ".join(_SERVICES_BY_PROVIDER_TYPE[provider_type])
