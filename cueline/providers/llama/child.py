"""The parent's handle on a llama.cpp child process: starts it, detects a stall, and stops it."""

import asyncio
import atexit
import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from loguru import logger

from cueline.extras import require_extra
from cueline.providers.llama import process as llama_process
from cueline.providers.loading import ModelError

with require_extra("local"):
    import psutil

_STALL_CHECK_INTERVAL_S = 15.0
_MIN_CPU_SHARE = 0.002  # An idle server's timers use less than this share of one core.


class ChildProcess:
    """Passes `settings` to `llama_process.start_server` in a new process, and blocks until it has loaded."""

    def __init__(self, **settings: str | int) -> None:
        process = subprocess.Popen(
            [sys.executable, "-P", llama_process.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            start_new_session=True,  # Ctrl-C must not stop it while the application drains its sessions.
        )
        self._process = process
        atexit.register(self.stop)
        assert process.stdin
        assert process.stdout
        # Command-line arguments would expose the API key to other users.
        print(json.dumps(settings), file=process.stdin, flush=True)
        first_line: str = process.stdout.readline().strip()
        if not first_line.startswith("http://"):
            self.stop()
            reason = first_line or f"the process exited with status {process.returncode}"
            raise ModelError(f"llama.cpp cannot load {settings['model_path']}: {reason}")
        self.url = first_line

    def get_exit_status(self) -> int | None:
        """Return the exit status, or None while the process is running."""
        return self._process.poll()

    def stop(self) -> None:
        """Kill the process and wait for it to exit."""
        atexit.unregister(self.stop)
        with self._process:  # Closes its pipes and reaps it.
            self._process.kill()

    @contextmanager
    def kill_if_stalled(self) -> Iterator[None]:
        """Kill the process if it uses no CPU time for a whole check interval while the block waits for it.

        Elapsed time cannot distinguish a slow or busy server from a hung one, but CPU time can.
        """
        loop = asyncio.get_running_loop()
        timer: asyncio.TimerHandle

        def check_cpu_time(previous_cpu_s: float | None) -> None:
            nonlocal timer
            cpu_s = self._get_cpu_seconds()
            if cpu_s is None:
                return
            if previous_cpu_s is None or cpu_s - previous_cpu_s > _MIN_CPU_SHARE * _STALL_CHECK_INTERVAL_S:
                timer = loop.call_later(_STALL_CHECK_INTERVAL_S, check_cpu_time, cpu_s)
                return
            logger.warning("llama.cpp used no CPU time for {:g} s, so it is killed", _STALL_CHECK_INTERVAL_S)
            self._process.kill()

        timer = loop.call_later(_STALL_CHECK_INTERVAL_S, check_cpu_time, None)
        try:
            yield
        finally:
            timer.cancel()

    def _get_cpu_seconds(self) -> float | None:
        """Include descendants, since on Windows a virtual environment's python.exe is only a launcher."""
        try:
            root_process = psutil.Process(self._process.pid)
            cpu_times = [
                process.cpu_times() for process in (root_process, *root_process.children(recursive=True))
            ]
        except psutil.Error:
            return None
        return float(sum(times.user + times.system for times in cpu_times))
