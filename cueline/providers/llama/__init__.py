"""A local LLM, served by llama.cpp in a child process."""

import math
import os
import time
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Any

from loguru import logger

from cueline.messages.chat import ChatMessage, Request, ToolCall
from cueline.providers.llama.server import LlamaServer
from cueline.providers.load_progress import report_progress, report_warning
from cueline.providers.loading import evict_model, load_once
from cueline.providers.openai_chat import OpenAIChat

DEFAULT_MODEL = "HuggingFaceTB/SmolLM3-3B"

_DEFAULT_OPTIONS = {"temperature": 0, "max_tokens": 256, "chat_template_kwargs": {"enable_thinking": False}}
# When tool calls are disabled, llama.cpp only stops parsing them, so their markup would be spoken.
_TEXT_ONLY_OPTIONS = {"grammar": r"root ::= [^<{\[ \n] [^<{]*"}
_RATE_SAMPLE_TOKENS = 7
_MIN_TOKENS_PER_SECOND = 6  # Below this, a tool call of 30 tokens delays the reply by more than 5 s.


class LocalLLM:
    """An LLM that runs on this machine. Instances that differ only in `options` share one server.

    Args:
        model: A .gguf file, a directory, or a hub name: `owner/repo/file.gguf`, or a SmolLM `owner/repo`.
        context: The maximum token count of one request.
        parallel: The maximum number of concurrent requests. Further requests queue.
        threads: The thread count. The default is every core up to four, or half of them if that is more.
        options: Fields that are added to the body of every request.
    """

    # No timeout, since a retry would queue behind the same work. `_stream_response` detects a hang.
    patience_ms = math.inf

    def __init__(
        self,
        model: str | os.PathLike[str] = DEFAULT_MODEL,
        *,
        context: int = 4096,
        parallel: int = 1,
        threads: int | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        self.model = os.fspath(model)
        self._server_arguments = (context, parallel, threads)
        self.context_tokens = context
        self._options = dict(options or {})
        self._clients: dict[tuple[str, str], OpenAIChat] = {}

    async def load(self) -> None:
        """Start the server if needed. Raise `ModelError` if the model cannot be found, downloaded or read."""
        await self._get_client(await self._get_server(), {}).load()

    async def prime(self, request: Request) -> None:
        """Load `request` into the prompt cache. The first priming also warns if the model is slow."""
        server = await self._get_server()
        if server.primed_request == request:
            return
        # Some chat templates reject a conversation without a user message.
        priming_request = Request(
            (*request.messages, ChatMessage("user", "Hi")), request.tools, may_call=False
        )
        if server.is_rate_measured:
            async for _ in self._stream_response(
                server, priming_request, {"max_tokens": 1} | _TEXT_ONLY_OPTIONS
            ):
                pass
        else:
            server.is_rate_measured = True
            with report_progress(f"Priming {self.model}"):
                tokens_per_second = await self._measure_token_rate(server, priming_request)
            if tokens_per_second < _MIN_TOKENS_PER_SECOND:
                report_warning(_format_slow_model_warning(self.model, tokens_per_second))
        server.primed_request = request

    async def generate(self, request: Request) -> AsyncGenerator[str | ToolCall]:
        """Yield the text and tool calls of the response. Raise `ServiceError` if the request fails."""
        overrides = {} if request.tools and request.may_call else _TEXT_ONLY_OPTIONS
        server = await self._get_server()
        await server.wait_for_abandoned_prompt()
        has_response_started = False
        try:
            async with aclosing(self._stream_response(server, request, overrides)) as items:
                async for item in items:
                    has_response_started = True
                    yield item
        finally:
            if not has_response_started:
                server.has_abandoned_prompt = True

    async def _measure_token_rate(self, server: LlamaServer, request: Request) -> float:
        """Return tokens per second, excluding prompt processing, or infinity if too few tokens arrive."""
        overrides = {"max_tokens": _RATE_SAMPLE_TOKENS, "ignore_eos": True} | _TEXT_ONLY_OPTIONS
        token_times_s = [
            time.monotonic() async for text in self._stream_response(server, request, overrides) if text
        ]
        elapsed_s = token_times_s[-1] - token_times_s[0] if token_times_s else 0
        return (len(token_times_s) - 1) / elapsed_s if elapsed_s else math.inf

    async def _stream_response(
        self, server: LlamaServer, request: Request, overrides: Mapping[str, Any]
    ) -> AsyncGenerator[str | ToolCall]:
        async with aclosing(self._get_client(server, overrides).generate(request)) as items:
            while True:
                with server.process.kill_if_stalled():
                    item = await anext(items, None)
                if item is None:
                    return
                yield item

    async def _get_server(self) -> LlamaServer:
        """Return the shared server, after restarting it if its process has exited."""
        server = await load_once(LlamaServer, self.model, *self._server_arguments)
        exit_status = server.process.get_exit_status()
        if exit_status is None:
            return server
        if evict_model(server):
            logger.warning("llama.cpp exited with status {}, so {} is loaded again", exit_status, self.model)
            server.process.stop()
        return await load_once(LlamaServer, self.model, *self._server_arguments)

    def _get_client(self, server: LlamaServer, overrides: Mapping[str, Any]) -> OpenAIChat:
        cache_key = (server.api_key, repr(overrides))
        if cache_key not in self._clients:
            options = {**_DEFAULT_OPTIONS, **server.options, **self._options, **overrides}
            self._clients[cache_key] = OpenAIChat(
                self.model, f"{server.url}/v1", server.api_key, options=options, dialect="openai"
            )
        return self._clients[cache_key]


def _format_slow_model_warning(model: str, tokens_per_second: float) -> str:
    return (
        f"{model} generates {tokens_per_second:.1f} tokens/s on this machine, and a conversation needs "
        f"{_MIN_TOKENS_PER_SECOND} or more, so replies will be slow. Use a hosted model (--llm openai:MODEL, "
        "or OpenAIChat in code), a server with a GPU (--llm MODEL --llm-url URL), or a smaller model "
        "(--llm FILE.gguf)."
    )
