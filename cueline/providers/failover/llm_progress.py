"""Deadlines for an LLM stream that keeps yielding items but makes no progress."""

import asyncio

from cueline.messages.chat import ToolCall

_PROGRESS_TIMEOUT_MS = 30_000
_MAX_TOOL_CALLS = 128
_MAX_TOOL_CALLS_AS_PROGRESS = 16


class ProgressMonitor:
    """Tracks the time since an LLM stream's last progress and last activity.

    Progress is speakable text or a new tool call. Activity also includes heartbeats and hidden text.
    Both timers start at the first item, since the wait for that item has its own deadline.
    """

    def __init__(self, activity_timeout_ms: float, provider_timeout_ms: float) -> None:
        self._activity_timeout_ms = activity_timeout_ms
        self._progress_timeout_ms = max(_PROGRESS_TIMEOUT_MS + provider_timeout_ms, activity_timeout_ms)
        self._get_time = asyncio.get_running_loop().time
        self._progress_time_s: float | None = None
        self._activity_time_s: float | None = None
        self._tool_call_keys: list[tuple[str, str]] = []

    def record_progress(self) -> None:
        """Restart both timers."""
        self._progress_time_s = self._get_time()
        self._activity_time_s = self._progress_time_s

    def record_activity(self) -> None:
        """Restart the activity timer. Raise `TimeoutError` if the progress timeout has expired."""
        self._activity_time_s = self._get_time()
        self.check_deadlines()

    def record_tool_call(self, tool_call: ToolCall) -> None:
        """Count a new tool call as progress, and a duplicate as activity. Raise if there are too many."""
        key = (tool_call.name, tool_call.arguments)
        if len(self._tool_call_keys) == _MAX_TOOL_CALLS:
            raise ValueError(f"the response has more than {_MAX_TOOL_CALLS} tool calls")
        if len(self._tool_call_keys) < _MAX_TOOL_CALLS_AS_PROGRESS and key not in self._tool_call_keys:
            self.record_progress()
        else:
            self.record_activity()
        self._tool_call_keys.append(key)

    def check_deadlines(self) -> None:
        """Raise `TimeoutError` if the last activity or the last progress is older than its timeout."""
        now_s = self._get_time()
        if self._activity_time_s is None:
            self._activity_time_s = now_s
        if self._progress_time_s is None:
            self._progress_time_s = now_s
        if (now_s - self._activity_time_s) * 1000 > self._activity_timeout_ms:
            raise TimeoutError(f"only whitespace or punctuation for {self._activity_timeout_ms} ms")
        if (now_s - self._progress_time_s) * 1000 > self._progress_timeout_ms:
            raise TimeoutError(f"no speakable text or new tool call for {self._progress_timeout_ms} ms")
