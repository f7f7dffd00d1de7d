"""The effect of an error's `retry_after_s` on the order and timing of attempts."""

import asyncio

import pytest

from cueline import Request, Settings
from cueline.providers.failover.attempts import ProviderError
from cueline.providers.failover.llm import FallbackLLM
from cueline.providers.openai_errors import ServiceError
from tests.support.manual_session import use_virtual_time


@pytest.mark.parametrize(
    ("retry_delays_s", "expected_attempts"),
    [
        ({"a": [None]}, [("a", 0), ("a", 0.25)]),
        ({"a": [2]}, [("a", 0), ("a", 2)]),
        ({"a": [30]}, [("a", 0), ("error", 0)]),
        ({"a": [30], "b": []}, [("a", 0), ("b", 0)]),
        ({"a": [30], "b": [1]}, [("a", 0), ("b", 0), ("b", 1)]),
        ({"a": [None], "b": [30]}, [("a", 0), ("b", 0), ("a", 0.5)]),
        ({"a": [30], "b": [30]}, [("a", 0), ("b", 0), ("error", 0)]),
    ],
)
@use_virtual_time
async def test_only_short_retry_delay_is_awaited_and_never_delays_fallback(retry_delays_s, expected_attempts):
    loop = asyncio.get_running_loop()
    start_time_s = loop.time()
    attempts = []

    def record_attempt(name):
        attempts.append((name, round(loop.time() - start_time_s, 2)))

    class RateLimitedLLM:
        """Fails once for each of its entries in `retry_delays_s`, and then responds."""

        def __init__(self, name):
            self._name = name
            self._delays_s = list(retry_delays_s[name])

        async def generate(self, request):
            record_attempt(self._name)
            if self._delays_s:
                raise ServiceError("answered 429", 429, self._delays_s.pop(0))
            yield "Hello."

    llm = FallbackLLM([RateLimitedLLM(name) for name in retry_delays_s], Settings())
    try:
        async for _ in llm.generate(Request(())):
            pass
    except ProviderError:
        record_attempt("error")
    assert attempts == expected_attempts
