import argparse
import asyncio
import subprocess
import sys
from types import SimpleNamespace

import httpx
import pytest

from cueline.cli import provider_options
from cueline.messages.chat import ChatMessage, Request
from cueline.providers._openai.http_clients import HttpClientCache
from cueline.providers.openai_chat import OpenAIChat
from cueline.providers.openai_errors import ServiceError
from cueline.providers.vendors import VENDORS

AGENT_FILE_PROVIDERS = {
    "stt": "from the agent file",
    "llm": "from the agent file",
    "tts": "from the agent file",
}
KEY_VARIABLES = [name for vendor in VENDORS.values() for name in vendor.api_key_variables]
LOOPBACK_URL = "http://127.0.0.1:8000/v1"


@pytest.fixture(autouse=True)
def _set_fake_api_keys(monkeypatch):
    for name in KEY_VARIABLES:
        monkeypatch.setenv(name, f"fake-{name}")


def create_providers(*argv, file_providers=AGENT_FILE_PROVIDERS):
    parser = argparse.ArgumentParser()
    provider_options.add_arguments(parser)
    return provider_options.create_providers(
        parser.parse_args(argv), SimpleNamespace(providers=file_providers), "en"
    )


@pytest.fixture
def capture_request(monkeypatch):
    """A function that returns the HTTP request that an LLM sends. The HTTP transport is mocked."""
    requests = []

    def reject_request(request):
        requests.append(request)
        return httpx.Response(401)

    async def send_request(llm):
        with pytest.raises(ServiceError, match="401"):
            await anext(llm.generate(Request((ChatMessage("user", "Hi"),))))
        return requests[-1]

    monkeypatch.setattr(
        HttpClientCache,
        "_create_client",
        lambda _: httpx.AsyncClient(transport=httpx.MockTransport(reject_request)),
    )
    return lambda llm: asyncio.run(send_request(llm))


@pytest.mark.parametrize(
    ("spec", "expected_host", "key_variable"),
    [
        ("openai:ft:small:me", "api.openai.com", "OPENAI_API_KEY"),
        ("anthropic:small", "api.anthropic.com", "ANTHROPIC_API_KEY"),
        ("gemini:small", "generativelanguage.googleapis.com", "GEMINI_API_KEY"),
        ("groq:openai/small", "api.groq.com", "GROQ_API_KEY"),
        ("cerebras:small", "api.cerebras.ai", "CEREBRAS_API_KEY"),
        ("ollama:llama3:8b", "localhost", None),
    ],
)
def test_each_service_is_sent_its_own_api_key(capture_request, spec, expected_host, key_variable):
    llm = create_providers("--llm", spec)["llm"]
    request = capture_request(llm)
    assert llm.model == spec.partition(":")[2]
    assert request.url.host == expected_host
    expected_authorization = f"Bearer fake-{key_variable}" if key_variable else None
    assert request.headers.get("authorization") == expected_authorization
    assert "fake" not in repr(llm)


@pytest.mark.parametrize(
    "url",
    [
        "http://api.openai.com/v1",
        "https://api.openai.com:8443/v1",
        "https://api.openai.com.test/v1",
        LOOPBACK_URL,
    ],
)
def test_custom_url_is_sent_no_api_key_and_the_unparsed_model_name(capture_request, url):
    llm = create_providers("--llm", "openai:small", "--llm-url", url)["llm"]
    request = capture_request(llm)
    assert llm.model == "openai:small"
    assert str(request.url) == f"{url}/chat/completions"
    assert "authorization" not in request.headers


@pytest.mark.parametrize(
    ("argv", "expected_repr"),
    [
        (["--stt", "openai"], "OpenAISTT('gpt-transcribe', base_url='https://api.openai.com/v1')"),
        (["--stt", "groq"], "OpenAISTT('whisper-large-v3-turbo', base_url='https://api.groq.com/openai/v1')"),
        (["--stt", "groq:other"], "OpenAISTT('other', "),
        (["--stt", "small", "--stt-url", LOOPBACK_URL], f"OpenAISTT('small', base_url='{LOOPBACK_URL}')"),
        (["--tts", "openai"], "OpenAITTS('alloy', 'gpt-4o-mini-tts', "),
        (["--tts", "openai:ash"], "OpenAITTS('ash', 'gpt-4o-mini-tts', "),
        (["--tts", "openai:other:ash"], "OpenAITTS('ash', 'other', "),
        (
            ["--tts", "kokoro:bella", "--tts-url", LOOPBACK_URL],
            f"OpenAITTS('bella', 'kokoro', base_url='{LOOPBACK_URL}')",
        ),
    ],
)
def test_hosted_stt_and_tts_specs_are_parsed(argv, expected_repr):
    provider_type = argv[0].removeprefix("--")
    assert repr(create_providers(*argv)[provider_type]).startswith(expected_repr)


def test_hub_names_and_paths_select_local_providers():
    providers = create_providers(
        "--stt", "openai/whisper-tiny", "--llm", r"C:\models\a.gguf", "--voice", "en_GB-alan-low"
    )
    assert [type(provider).__name__ for provider in providers.values()] == ["Whisper", "LocalLLM", "Piper"]
    assert providers["stt"].model == "openai/whisper-tiny"
    assert providers["llm"].model == r"C:\models\a.gguf"
    assert providers["tts"].voice == "en_GB-alan-low"


def test_options_override_the_agent_file_which_overrides_the_defaults():
    providers = create_providers(
        "--llm",
        "groq:a",
        "--llm",
        "gemini:b",
        file_providers={"llm": "from the agent file", "stt": "from the agent file"},
    )
    assert [llm.model for llm in providers["llm"]] == ["a", "b"]
    assert providers["stt"] == "from the agent file"
    assert type(providers["tts"]).__name__ == "Piper"


@pytest.mark.parametrize(
    ("argv", "expected_pattern"),
    [
        (["--llm", "openai"], "needs a model"),
        (["--llm", "llama3:8b"], "none of the services .*ollama.*--llm-url"),
        (["--stt", "anthropic"], "none of the services openai, groq"),
        (["--tts-url", LOOPBACK_URL], "--tts-url needs --tts"),
    ],
)
def test_invalid_spec_raises_value_error(argv, expected_pattern):
    with pytest.raises(ValueError, match=expected_pattern):
        create_providers(*argv)


def test_missing_api_key_error_names_the_variable(monkeypatch):
    monkeypatch.delenv("GEMINI_API_KEY")
    assert create_providers("--llm", "gemini:small")["llm"].model == "small"
    monkeypatch.setenv("GOOGLE_API_KEY", " ")
    with pytest.raises(LookupError, match=r"^Set GEMINI_API_KEY [^\n]+$"):
        create_providers("--llm", "gemini:small")
    unloaded_llm = OpenAIChat("small", VENDORS["gemini"].url)
    with pytest.raises(ServiceError, match=r"^Set GEMINI_API_KEY"):
        asyncio.run(unloaded_llm.load())


def test_hosted_providers_import_no_local_model_library():
    script = """
import argparse, sys, types
from cueline.cli import provider_options
parser = argparse.ArgumentParser()
provider_options.add_arguments(parser)
initial_modules = set(sys.modules)
provider_options.create_providers(parser.parse_args(), types.SimpleNamespace(providers={}), "en")
print(*{name.partition(".")[0] for name in set(sys.modules) - initial_modules})
"""
    argv = [sys.executable, "-c", script, "--stt", "groq", "--llm", "groq:a", "--tts", "openai"]
    imported_packages = set(subprocess.run(argv, capture_output=True, text=True, check=True).stdout.split())
    assert "httpx" in imported_packages
    assert not imported_packages & {"numpy", "onnxruntime", "faster_whisper", "piper_tts", "huggingface_hub"}
