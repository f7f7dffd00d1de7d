"""Loads a session's providers, and wraps them in timeouts, fallbacks and the phrase cache."""

import functools
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from loguru import logger

from cueline.actors.protocols import VAD, LiveKitPlugin, TurnModel
from cueline.actors.speech.tokenizer import split_sentences
from cueline.agent import Agent
from cueline.messages.chat import ChatMessage, Request
from cueline.messages.settings import Settings
from cueline.providers._livekit.plugins import wrap_livekit_plugin
from cueline.providers.capabilities import get_capabilities
from cueline.providers.failover.attempts import FailureTimes, ProviderError
from cueline.providers.failover.phrase_cache import CachedTTS
from cueline.providers.failover.stt import ReconnectingSTT
from cueline.providers.failover.synthesis_scheduler import SynthesisScheduler
from cueline.providers.failover.tts import FallbackTTS

_REQUIRED_METHODS = {"stt": "open", "llm": "generate", "tts": "synthesize"}


class SessionProviders:
    """A session's default providers. Each of `stt`, `llm` and `tts` is one provider or a fallback list."""

    def __init__(
        self,
        agent: Agent,
        stt: object,
        llm: object,
        tts: object,
        vad: VAD | LiveKitPlugin | None = None,
        turn_model: TurnModel | None = None,
    ) -> None:
        self._stt_providers = normalize_providers("stt", stt)
        self.llm_providers = normalize_providers("llm", llm)
        self.tts_providers = normalize_providers("tts", tts)
        if vad is None:
            from cueline.providers.silero import SileroVAD

            vad = SileroVAD()
        self.vad: VAD = wrap_livekit_plugin("vad", vad)
        self.turn_model = turn_model
        self.stt = ReconnectingSTT(self._stt_providers, agent.settings)
        self.synthesis_scheduler = SynthesisScheduler()
        self._agent = agent

    async def load(self, history: Sequence[ChatMessage], agent: Agent | None = None) -> None:
        """Load the default providers and those of `agent`, and prime the agent's LLM with `history`.

        `agent` is the first active agent. It defaults to the one that was passed to the constructor.
        """
        agent = agent or self._agent
        system_messages = (ChatMessage("system", agent.instructions),) if agent.instructions else ()
        priming_request = Request((*system_messages, *history), agent.tool_specs)
        for providers in ([self.vad], [self.turn_model], self._stt_providers, self.tts_providers):
            await load_providers(providers)
        await load_providers(self.llm_providers, priming_request if agent.llm is None else None)
        if agent.tts is not None:
            await load_providers(normalize_providers("tts", agent.tts))
        if agent.llm is not None:
            await load_providers(normalize_providers("llm", agent.llm), priming_request)


class AgentTTS:
    """An agent's TTS providers, with failover and a cache of its greeting and built-in phrases."""

    def __init__(
        self,
        providers: list[Any],
        agent: Agent,
        settings: Settings,
        failure_times: FailureTimes,
        scheduler: SynthesisScheduler,
    ) -> None:
        self.providers = providers
        self._settings = settings
        self._scheduler = scheduler
        language_code = settings.language.code
        built_in_phrases = _split_phrases(agent.get_cached_phrases(settings), language_code)
        self._built_in_phrases = _add_transformed_phrases(agent, built_in_phrases)
        greeting_phrases = _add_transformed_phrases(agent, _split_phrases((agent.greeting,), language_code))
        cacheable_phrases = {*self._built_in_phrases, *greeting_phrases}
        self._cached_providers = [CachedTTS(provider, cacheable_phrases) for provider in providers]
        self.tts = FallbackTTS(self._cached_providers, settings, failure_times, scheduler)

    async def prefetch_phrases(self) -> None:
        """Fill the phrase cache, one phrase at a time, while no live speech is being synthesized."""
        # A separate failover order, so that a failure here cannot demote the session's preferred TTS.
        tts = FallbackTTS(self._cached_providers, self._settings)
        for phrase in self._built_in_phrases:
            if not self._cached_providers[0].is_cached(phrase):
                await self._scheduler.run_prefetch(functools.partial(_prefetch_phrase, tts, phrase))


async def _prefetch_phrase(tts: FallbackTTS, phrase: str) -> None:
    with suppress(ProviderError):  # The phrase is synthesized again when it is needed.
        async for _ in tts.synthesize(phrase):
            pass


@functools.lru_cache(maxsize=256)
def _split_phrases(phrases: tuple[str, ...], language_code: str) -> tuple[str, ...]:
    """Split `phrases` into the distinct text chunks that the SpeechQueue will send to the TTS."""
    return tuple(
        dict.fromkeys(chunk.text for phrase in phrases for chunk in split_sentences(phrase, language_code))
    )


def _add_transformed_phrases(agent: Agent, phrases: tuple[str, ...]) -> tuple[str, ...]:
    """Return the output of the agent's `shape` hook for each phrase, followed by the original `phrases`.

    The originals are kept because the error phrase for a failed hook is played untransformed.
    """
    if agent.shape is None:
        return phrases
    transformed_phrases = []
    for phrase in phrases:
        with suppress(Exception):  # The error is reported when the phrase is about to be played.
            transformed_phrases.append(agent.transform_text(phrase))
    return tuple(dict.fromkeys((*filter(None, transformed_phrases), *phrases)))


async def load_providers(providers: Sequence[object], priming_request: Request | None = None) -> None:
    """Load each of `providers`, and prime it with `priming_request` if there is one.

    Each error is logged. The first is raised only if every provider fails, so that a fallback can be used.
    """
    errors = []
    for provider in providers:
        capabilities = get_capabilities(provider)
        try:
            if capabilities.load:
                await capabilities.load()
            if priming_request and capabilities.prime:
                await capabilities.prime(priming_request)
        except Exception as error:
            logger.warning("{} did not load: {}", capabilities.provider_name, error)
            errors.append(error)
    if len(errors) == len(providers):
        raise errors[0]


def normalize_providers(provider_type: str, argument: object) -> list[Any]:
    """Return the providers in `argument`, in order of preference, with LiveKit plugins adapted.

    Args:
        provider_type: "stt", "llm" or "tts".
        argument: One provider, or a list or tuple of providers.

    Raises:
        TypeError: `argument` is empty, or holds a class or an object without the required method.
    """
    candidates = argument if isinstance(argument, list | tuple) else [argument]
    providers = [wrap_livekit_plugin(provider_type, candidate) for candidate in candidates]
    method_name = _REQUIRED_METHODS[provider_type]
    if not providers or not all(_is_instance_with_method(provider, method_name) for provider in providers):
        raise TypeError(
            f"{provider_type} must be an object with the method {method_name}(), or a list of them, "
            f"not {argument!r}"
        )
    return providers


def _is_instance_with_method(provider: object, method_name: str) -> bool:
    return hasattr(provider, method_name) and not isinstance(provider, type)
