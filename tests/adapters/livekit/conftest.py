"""The server for these tests: the fake server, or the one at $CUELINE_TEST_LIVEKIT_URL."""

import os
import secrets
import subprocess
import sys

import pytest

from tests.support.paths import REPOSITORY_ROOT


@pytest.fixture(autouse=True)
def _unset_livekit_url(monkeypatch):
    """Keep a transport from sending API requests to a server that the environment names."""
    monkeypatch.delenv("LIVEKIT_URL", raising=False)


@pytest.fixture(scope="package")
def server():
    from tests.adapters.livekit.participants import LiveKitServer

    if url := os.environ.get("CUELINE_TEST_LIVEKIT_URL"):
        yield LiveKitServer(url, os.environ["LIVEKIT_API_KEY"], os.environ["LIVEKIT_API_SECRET"])
        return
    pytest.importorskip("aiortc")
    from aioice.ice import get_host_addresses

    if not get_host_addresses(use_ipv4=True, use_ipv6=False):
        pytest.skip("LiveKit's SDK needs a network interface besides loopback")
    api_key = "test-key"
    api_secret = secrets.token_hex(32)
    with subprocess.Popen(
        [sys.executable, "-m", "tests.adapters.livekit.fake_server"],
        cwd=REPOSITORY_ROOT,
        env={**os.environ, "LIVEKIT_API_KEY": api_key, "LIVEKIT_API_SECRET": api_secret},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as process:
        port = int(process.stdout.readline())
        yield LiveKitServer(f"ws://127.0.0.1:{port}", api_key, api_secret)
