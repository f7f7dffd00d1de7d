"""The boundary at which an LLM's requests get their secrets back, and its sensitive tool calls lose them."""

from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial

from msgspec.structs import replace

from cueline.actors.protocols import LLM
from cueline.actors.truncation import get_result_limit, truncate_result
from cueline.messages.agent import AgentConfig
from cueline.messages.chat import ChatMessage, Request, ToolCall
from cueline.providers.capabilities import ProviderWrapper, get_retry_after_s
from cueline.redaction import TOKEN_START, SecretStore, replace_tokens

_MIN_SECRET_CHARS = 200


class WithheldError(Exception):
    """An LLM's error without its message, since vendors quote requests and replies in their errors."""

    def __init__(self, error: Exception) -> None:
        super().__init__(f"{type(error).__name__}, whose text is withheld since this call holds secrets")
        self.retry_after_s = get_retry_after_s(error)


class RedactingLLM(ProviderWrapper[LLM]):
    """Resolves the tokens in each request to `inner`, and tokenizes its calls of sensitive tools."""

    def __init__(self, inner: LLM, secret_store: SecretStore, agent_config: AgentConfig) -> None:
        super().__init__(inner)
        self._secret_store = secret_store
        self._tools = agent_config.tools
        self._max_result_chars = get_result_limit(agent_config.context_chars)
        self._sensitive_tool_names = [name for name, tool in self._tools.items() if tool.sensitive]
        secret_store.register_tools(self._tools.values())
        if prime := self.capabilities.prime:
            self.capabilities = replace(self.capabilities, prime=partial(self._prime_with_redaction, prime))

    def generate(self, request: Request) -> AsyncIterator[str | ToolCall]:
        """Stream the reply to `request`. An error that may quote a secret becomes a `WithheldError`."""
        request = self._detokenize_request(request)
        if self._secret_store.is_in_use:
            return self._generate_with_redaction(request)
        return self.inner.generate(request)

    async def _prime_with_redaction(
        self, prime: Callable[[Request], Awaitable[None]], request: Request
    ) -> None:
        try:
            await prime(self._detokenize_request(request))
        except Exception as error:
            raise self._redact_error(error) from None

    async def _generate_with_redaction(self, request: Request) -> AsyncIterator[str | ToolCall]:
        try:
            async for item in self.inner.generate(request):
                if isinstance(item, ToolCall):
                    yield self._secret_store.tokenize_tool_call(item, self._tools)
                else:
                    yield item
        except Exception as error:
            raise self._redact_error(error) from None

    def _detokenize_request(self, request: Request) -> Request:
        messages = self._secret_store.detokenize_history(request.messages)
        if self._secret_store:
            messages = tuple(map(self._truncate_secrets, request.messages, messages, strict=True))
        return replace(request, messages=messages)

    def _truncate_secrets(self, tokenized: ChatMessage, detokenized: ChatMessage) -> ChatMessage:
        """The actors saw a short token in place of a sensitive result, so they could not truncate it."""
        if tokenized.role != "tool" or TOKEN_START not in tokenized.content:
            return detokenized
        token_count = tokenized.content.count(TOKEN_START)
        available_chars = self._max_result_chars - len(tokenized.content)
        max_chars = max(_MIN_SECRET_CHARS, available_chars // token_count)
        content = replace_tokens(
            tokenized.content,
            lambda token: truncate_result(self._secret_store.detokenize_text(token), max_chars),
        )
        return replace(detokenized, content=content)

    def _redact_error(self, error: Exception) -> Exception:
        if self._secret_store or any(name in str(error) for name in self._sensitive_tool_names):
            return WithheldError(error)
        return error
