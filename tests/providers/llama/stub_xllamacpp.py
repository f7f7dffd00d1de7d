"""Replaces `xllamacpp` in the child process. The "model" file is JSON that sets the stub's speed."""

import json
import os
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace


class CommonParams:
    def __init__(self):
        self.model = SimpleNamespace()
        self.cpuparams = SimpleNamespace()
        self.cpuparams_batch = SimpleNamespace()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        """Reply with the process id, once for each token."""
        self.rfile.read(int(self.headers["Content-Length"]))
        config = self.server.config
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        prompt_end_time = time.monotonic() + config.get("prompt_s", 0)
        while time.monotonic() < prompt_end_time:  # Uses CPU time, as prompt processing does.
            pass
        for _ in range(config.get("token_count", 1)):
            time.sleep(config.get("token_s", 0))
            self._send_choice({"delta": {"content": f"{os.getpid()} "}})
        self._send_choice({"finish_reason": "stop"})

    def _send_choice(self, choice):
        self.wfile.write(f"data: {json.dumps({'choices': [choice]})}\n\n".encode())


class Server:
    def __init__(self, params):
        server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        server.config = json.loads(Path(params.model.path).read_text())
        self.listening_address = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
