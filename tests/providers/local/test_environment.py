"""The model libraries' environment variables. They are read at import, so each test uses a subprocess."""

import os
import subprocess
import sys
import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

DOWNLOAD_SCRIPT = """
from cueline.providers._local.store import download_hub_file
print(download_hub_file("owner/model/a.onnx").read_text())
"""


class MirrorHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(self.server.status)
        for name, value in {"X-Repo-Commit": "0" * 40, "ETag": "abc", "Content-Length": "5"}.items():
            self.send_header(name, value)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(b"model")


def download_from_mirror(cache_directory, status=HTTPStatus.OK, **variables):
    """Run `DOWNLOAD_SCRIPT` against a local mirror that responds with `status`."""
    with HTTPServer(("127.0.0.1", 0), MirrorHandler) as mirror:
        mirror.status = status
        threading.Thread(target=mirror.serve_forever, daemon=True).start()
        variables["HF_ENDPOINT"] = f"http://localhost:{mirror.server_port}"
        variables["CUELINE_CACHE"] = str(cache_directory)
        command = [sys.executable, "-c", DOWNLOAD_SCRIPT]
        process = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
        mirror.shutdown()
    return process


@pytest.mark.parametrize("module_name", ["llama", "piper", "silero", "smart_turn", "whisper"])
def test_telemetry_is_disabled_before_libraries_are_imported(module_name):
    script = f"""
import os, sys
class ImportHook:
    def find_spec(self, name, *_):
        if name in ("onnxruntime", "huggingface_hub"):
            print(os.environ["ORT_DISABLE_TELEMETRY"], os.environ["HF_HUB_DISABLE_TELEMETRY"])
sys.meta_path.insert(0, ImportHook())
import cueline.providers.{module_name}
"""
    environment = {name: value for name, value in os.environ.items() if "TELEMETRY" not in name}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert set(output.split()) == {"1"}


def test_download_succeeds_with_very_large_etag_timeout(tmp_path):
    process = download_from_mirror(tmp_path, HF_HUB_ETAG_TIMEOUT="2000000000")
    assert process.stdout == "model\n", process.stderr


@pytest.mark.parametrize("status", [HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND])
def test_mirror_error_status_is_reported(tmp_path, status):
    process = download_from_mirror(tmp_path, status)
    assert process.stderr.splitlines()[-1].endswith(f"lacks it or denies access (HTTP {status.value})")
