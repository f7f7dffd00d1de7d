"""Resolves a GGUF model and serves it from a child process, on loopback and with a random API key."""

import asyncio
import importlib.util
import os
import secrets
from contextlib import suppress
from pathlib import Path

from cueline.extras import require_extra
from cueline.messages.chat import Request
from cueline.providers._local import store
from cueline.providers._local.environment import configure_environment
from cueline.providers._openai.http_clients import HttpClientCache
from cueline.providers.llama import conversion
from cueline.providers.llama.child import ChildProcess
from cueline.providers.load_progress import report_progress

configure_environment()
with require_extra("local"):
    import httpx

    if importlib.util.find_spec("xllamacpp") is None:
        raise ModuleNotFoundError(name="xllamacpp")

_HOST = "127.0.0.1"
_SMOLLM_TEMPLATE_PATH = Path(__file__).with_name("smollm.jinja")
# SmolLM3 often claims that an action is done instead of calling the tool. In those cases `<tool_call>` is a
# close second in probability, and elsewhere it is far behind, so a small logit bias separates the cases.
_TOOL_CALL_LOGIT_BIAS = 3.0
_BANNED_TAGS = ("<", "<tool_response>", "<think>", "<code>")  # These would be spoken.
_SMOLLM3_OPTIONS = {
    "logit_bias": [["<tool_call>", _TOOL_CALL_LOGIT_BIAS], *([tag, False] for tag in _BANNED_TAGS)]
}
_SLOT_POLL_INTERVAL_S = 0.02
_SLOT_TIMEOUT_S = 3
_HEADER_BYTES = 256
_MAX_FULLY_USED_CORES = 4


class LlamaServer:
    """A running llama.cpp server, and the state that its clients share. The constructor blocks."""

    def __init__(self, model: str, context_tokens: int, slot_count: int, thread_count: int | None) -> None:
        model_path = _resolve_model_path(model)
        header = _read_header(model_path)
        chat_template = _SMOLLM_TEMPLATE_PATH.read_text(encoding="utf-8") if b"smollm" in header else ""
        self.options = _SMOLLM3_OPTIONS if b"smollm3" in header else {}
        self.api_key = secrets.token_urlsafe()
        self.primed_request: Request | None = None
        self.is_rate_measured = False
        self.has_abandoned_prompt = False
        """A request was cancelled during prompt processing, which llama.cpp cannot interrupt."""
        self._clients = HttpClientCache(_HOST, keep_alive=False)

        with report_progress(f"Loading {model}"):
            self.process = ChildProcess(
                host=_HOST,
                api_key=self.api_key,
                model_path=str(model_path),
                chat_template=chat_template,
                context_tokens=context_tokens,
                slot_count=slot_count,
                thread_count=thread_count or _get_default_thread_count(),
            )
        self.url = self.process.url

    async def wait_for_abandoned_prompt(self) -> None:
        """If `has_abandoned_prompt` is true, wait up to `_SLOT_TIMEOUT_S` for an idle slot.

        The wait is on the client side because llama.cpp processes every queued prompt, even a cancelled one.
        """
        client = await self._clients.get_client()
        headers = {"Authorization": f"Bearer {self.api_key}"}
        with suppress(TimeoutError, httpx.HTTPError):
            async with asyncio.timeout(_SLOT_TIMEOUT_S):
                while self.has_abandoned_prompt:
                    response = await client.get(f"{self.url}/slots", headers=headers)
                    if not all(slot["is_processing"] for slot in response.raise_for_status().json()):
                        break
                    await asyncio.sleep(_SLOT_POLL_INTERVAL_S)
        self.has_abandoned_prompt = False


def _resolve_model_path(model: str) -> Path:
    local_path = store.find_local_path(model)
    if local_path and local_path.is_file():
        return local_path
    if local_path and any(local_path.glob("*.gguf")):
        return store.get_only_file(local_path, "*.gguf")
    if not local_path and model.endswith(".gguf"):
        return store.download_hub_file(model)
    directory = store.convert_model(
        model, conversion.FILE_PATTERNS, conversion.convert_checkpoint, conversion.FORMAT_VERSION
    )
    return directory / conversion.OUTPUT_FILENAME


def _read_header(model_path: Path) -> bytes:
    """Return the raw architecture and name fields in lower case. A GGUF parser would take seconds."""
    with model_path.open("rb") as model_file:
        return model_file.read(_HEADER_BYTES).lower()


def _get_default_thread_count() -> int:
    core_count = os.process_cpu_count() or 1
    # On a larger machine, half are probably hyperthreads or slow cores, and the speech models also need CPU.
    return min(core_count, max(_MAX_FULLY_USED_CORES, core_count // 2))
