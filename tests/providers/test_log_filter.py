"""Credentials in the log records of httpx and LiveKit."""

import asyncio
import logging

from aiohttp import web
from livekit.plugins import deepgram

from cueline.providers._livekit.plugins import wrap_livekit_plugin
from cueline.providers.openai_tts import OpenAITTS
from tests.providers.openai.fake_server import serve_routes

API_KEY = "key-for-the-log-filter"


def test_url_credentials_are_masked_in_the_httpx_log(caplog):
    async def handle_speech(request):
        assert request.query["key"] == API_KEY
        return web.Response(body=bytes(100), content_type="audio/pcm")

    async def run_test():
        async with serve_routes({"/audio/speech": handle_speech}) as url:
            base_url = url.replace("://", "://user:url-password@") + f"?key={API_KEY}"
            return [speech async for speech in OpenAITTS(base_url=base_url).synthesize("Hello.")]

    with caplog.at_level(logging.INFO, "httpx"):
        assert asyncio.run(run_test())
    assert "/audio/speech?***" in caplog.text
    assert API_KEY not in caplog.text
    assert "url-password" not in caplog.text


def test_plugin_key_is_masked_in_message_traceback_and_extra_fields(caplog):
    plugin = deepgram.STT(api_key=API_KEY)
    wrap_livekit_plugin("stt", plugin)
    error = ConnectionError(f"Token {API_KEY} was rejected")
    for logger_name in ("livekit.agents", "livekit.plugins.deepgram"):
        extra = {"headers": {"Authorization": API_KEY}, "attempt": 2}
        logging.getLogger(logger_name).error("failed: %s", error, exc_info=error, extra=extra)
    assert caplog.text.count("Token *** was rejected") == 4
    assert [record.attempt for record in caplog.records] == [2, 2]
    assert API_KEY not in repr([vars(record) for record in caplog.records])
