"""The agents that take part in one session, each with its providers, indexed by configuration number."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass

from cueline.agent import Agent
from cueline.messages.agent import AgentConfig
from cueline.messages.audio import Speech
from cueline.messages.chat import Request, ToolCall
from cueline.messages.settings import Settings
from cueline.messages.speech import TextTransformResult
from cueline.providers.capabilities import get_capabilities
from cueline.providers.failover.attempts import FailureTimes
from cueline.providers.failover.llm import FallbackLLM
from cueline.redaction import SecretStore
from cueline.runtime.log import log_failure
from cueline.runtime.serialization import encode_json
from cueline.runtime.watchdog import BlockingCallback, detect_blocking
from cueline.session.providers import AgentTTS, SessionProviders, load_providers, normalize_providers
from cueline.session.redacting_llm import RedactingLLM

_CHARS_PER_TOKEN = 3  # a low estimate
_HISTORY_FRACTION = 0.6  # the rest of the context is for the open turn, its reads and the reply


@dataclass(slots=True, eq=False, kw_only=True)
class AgentInstance:
    """One revision of an agent, bound to this session's providers."""

    agent_id: int
    """The configuration number of the agent's first revision."""
    source_agent: Agent
    agent: Agent
    """`source_agent` as `Session.adapt` returned it."""
    config: AgentConfig
    llm_providers: list[object]
    llm: FallbackLLM
    tts: AgentTTS
    depth: int = 0
    """The nesting level of the agent's sub-agent task, or 0 if it has none."""
    is_loaded: bool = False
    load_task: asyncio.Task[None] | None = None


class AgentRegistry:
    """Creates an `AgentInstance` for each agent, and calls its providers on behalf of the actors."""

    def __init__(
        self,
        initial_agent: Agent,
        *,
        providers: SessionProviders,
        secrets: SecretStore,
        run_prepare_hook: Callable[[Agent, str, int], Awaitable[str]],
        on_block: BlockingCallback,
        adapt: Callable[[Agent], Agent] | None,
    ) -> None:
        self._providers = providers
        self._secrets = secrets
        self._run_prepare_hook = run_prepare_hook
        self.on_block = on_block
        self._adapt = adapt
        self._default_settings = initial_agent.settings
        self._instances: list[AgentInstance] = []
        self._is_priming = False
        self._provider_failure_times: FailureTimes = {}
        self.active = self.register(initial_agent)

    def __getitem__(self, config_number: int) -> AgentInstance:
        return self._instances[config_number]

    @property
    def settings(self) -> Settings:
        """The settings of the active agent."""
        return self.active.config.settings

    def register(self, source_agent: Agent) -> AgentInstance:
        """Return the agent's instance. Providers and settings that it lacks are taken from the session."""
        for instance in self._instances:
            if instance.source_agent is source_agent:
                return instance
        agent = self._adapt(source_agent) if self._adapt else source_agent
        settings = agent.settings.inherit_from(self._default_settings)
        agent.check_language(settings.language)
        llms = self._providers.llm_providers if agent.llm is None else normalize_providers("llm", agent.llm)
        tts_providers = (
            self._providers.tts_providers if agent.tts is None else normalize_providers("tts", agent.tts)
        )
        config = AgentConfig(
            number=len(self._instances),
            name=agent.name,
            instructions=agent.instructions,
            tools=agent.tool_infos,
            tool_specs=agent.tool_specs,
            has_prepare_hook=agent.prepare is not None,
            supports_priming=any(get_capabilities(llm).prime for llm in llms),
            has_shape_hook=agent.shape is not None,
            context_chars=min(_get_history_limit(llm, agent, settings) for llm in llms),
            settings=settings,
        )
        failure_times = self._provider_failure_times
        instance = AgentInstance(
            agent_id=config.number,
            source_agent=source_agent,
            agent=agent,
            config=config,
            llm_providers=llms,
            llm=FallbackLLM(
                [RedactingLLM(llm, self._secrets, config) for llm in llms], settings, failure_times
            ),
            tts=AgentTTS(tts_providers, agent, settings, failure_times, self._providers.synthesis_scheduler),
        )
        self._instances.append(instance)
        return instance

    async def load_providers(self, instance: AgentInstance) -> None:
        """Load the providers that `instance` does not share with the session."""
        try:
            if instance.llm_providers is not self._providers.llm_providers:
                await load_providers(instance.llm_providers)
            if instance.tts.providers is not self._providers.tts_providers:
                await load_providers(instance.tts.providers)
        finally:
            instance.is_loaded = True

    def generate(self, config_number: int, request: Request) -> AsyncIterator[str | ToolCall]:
        """Stream the LLM's response to `request`."""
        instance = self._instances[config_number]
        return _defer_until_loaded(instance, instance.llm.generate(request))

    def synthesize(self, config_number: int, text: str) -> AsyncIterator[Speech]:
        """Stream the audio of `text` from the TTS."""
        instance = self._instances[config_number]
        return _defer_until_loaded(instance, instance.tts.tts.synthesize(text))

    def transform_text(self, config_number: int, text: str) -> TextTransformResult:
        """Apply the agent's `shape` hook to `text`, and return any exception as a problem."""
        try:
            with detect_blocking("the shape hook", self.on_block):
                return TextTransformResult(self._instances[config_number].agent.transform_text(text))
        except Exception as error:
            log_failure(
                "The shape hook failed", error, redact_message=True
            )  # its purpose may be to redact `text`
            return TextTransformResult("", error_message=f"shape: {type(error).__name__}")

    async def prepare_context(self, config_number: int, text: str) -> str:
        """Return the `prepare` hook's context for the user's `text`."""
        instance = self._instances[config_number]
        return await self._run_prepare_hook(instance.agent, text, instance.config.settings.prepare_ms)

    async def prime(self, config_number: int, request: Request) -> None:
        """Prewarm the LLM's prompt cache with `request`, unless an earlier call is still doing so."""
        if self._is_priming:
            return
        self._is_priming = True
        try:
            await self._instances[config_number].llm.prime(request)
        finally:
            self._is_priming = False


def _defer_until_loaded[T](instance: AgentInstance, stream: AsyncIterator[T]) -> AsyncIterator[T]:
    """The time spent loading does not count toward a provider's timeouts."""

    async def iter_after_load(load_task: asyncio.Task[None]) -> AsyncIterator[T]:
        await asyncio.wait([load_task])
        async for item in stream:
            yield item

    if instance.is_loaded or instance.load_task is None:
        return stream
    return iter_after_load(instance.load_task)


def _get_history_limit(llm: object, agent: Agent, settings: Settings) -> int:
    """Return how many characters of history fit into a request to `llm`."""
    context_tokens = get_capabilities(llm).context_tokens
    if context_tokens is None:
        return settings.context_chars
    fixed_chars = len(agent.instructions) + len(encode_json(agent.tool_specs))
    history_chars = round((context_tokens * _CHARS_PER_TOKEN - fixed_chars) * _HISTORY_FRACTION)
    return min(settings.context_chars, max(0, history_chars))
