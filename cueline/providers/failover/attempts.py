"""Selects the provider for each attempt, and the backoff between attempts."""

import asyncio
import math
from collections.abc import Sequence

from loguru import logger

from cueline.providers.capabilities import get_capabilities, get_retry_after_s
from cueline.runtime.tasks import is_failure

FailureTimes = dict[int, float]
"""The loop time of each provider's last failure, by the `id` of the unwrapped provider.

A session's agents share one, so that a newly activated agent does not wait for a provider that is down.
"""

_BACKOFF_PER_FAILURE_S = 0.25
_MAX_RETRY_DELAY_S = 2.5  # Beyond this delay, the error phrase is preferable to more silence.


class ProviderError(Exception):
    """Every attempt failed. The message names the last provider and its error."""


class FailoverList[Provider]:
    """One session's providers of one type, in order of preference.

    A provider that fails moves to the end, so that later requests do not wait for its timeout again.
    """

    def __init__(
        self, providers: Sequence[Provider], max_attempts: int, failure_times: FailureTimes | None = None
    ) -> None:
        self._failure_times = {} if failure_times is None else failure_times
        self._providers = sorted(providers, key=self._get_failure_time_s)
        self._max_attempts = max(max_attempts, len(providers))
        self._retry_times_s: dict[int, float] = {}

    @property
    def preferred(self) -> Provider:
        """The provider for the next attempt."""
        return self._providers[0]

    def demote_provider(self, provider: Provider) -> None:
        """Move `provider` to the end of the list."""
        self._providers.sort(key=lambda candidate: candidate is provider)

    async def handle_failure(self, provider: Provider, error: BaseException, failure_count: int) -> None:
        """Demote `provider`, and return when the next attempt may start.

        The `retry_after_s` of `error` delays the next attempt on `provider`, but never the first attempt on
        another provider.

        Raises:
            ProviderError: No attempt is left, or every provider requires too long a delay.
            BaseException: `error` itself, if it is not a failure, such as this task's cancellation.
        """
        if not is_failure(error):
            raise error
        capabilities = get_capabilities(provider)
        description = f"{capabilities.provider_name}: {type(error).__name__}: {error}"
        logger.warning("{} (attempt {} of {})", description, failure_count, self._max_attempts)
        self.demote_provider(provider)
        now_s = asyncio.get_running_loop().time()
        self._failure_times[id(capabilities.provider)] = now_s
        self._retry_times_s[id(provider)] = now_s + (get_retry_after_s(error) or 0)
        if failure_count < len(self._providers):
            return
        self._providers.sort(key=lambda candidate: self._get_retry_delay_s(candidate, now_s))
        retry_delay_s = self._get_retry_delay_s(self.preferred, now_s)
        if failure_count >= self._max_attempts or retry_delay_s > _MAX_RETRY_DELAY_S:
            raise ProviderError(description) from error
        await asyncio.sleep(max(retry_delay_s, _BACKOFF_PER_FAILURE_S * failure_count))

    def _get_failure_time_s(self, provider: Provider) -> float:
        if not self._failure_times:
            return -math.inf
        return self._failure_times.get(id(get_capabilities(provider).provider), -math.inf)

    def _get_retry_delay_s(self, provider: Provider, now_s: float) -> float:
        return max(0, self._retry_times_s.get(id(provider), now_s) - now_s)
