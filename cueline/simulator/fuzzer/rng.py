"""The random number generator from which every part of a generated scenario is drawn."""

from random import Random

_TIME_RESOLUTIONS_MS = (1, 10, 50, 100)


class SeededRandom(Random):
    """One named random stream of a seed.

    Each part of a scenario has its own `stream_name`, so a change to how one part is generated does not
    affect the others. Within a stream, adding, removing or reordering a draw changes every seed's scenario.
    """

    def __init__(self, seed: int, stream_name: str) -> None:
        super().__init__(f"{seed} {stream_name}")
        self._resolution_ms = _TIME_RESOLUTIONS_MS[seed % len(_TIME_RESOLUTIONS_MS)]

    def draw_bool(self, probability: float) -> bool:
        """Return True with `probability`."""
        return self.random() < probability

    def draw_one_of[T](self, *options: T) -> T:
        """Return one of `options`. Repeat an option to give it more weight."""
        return self.choice(options)

    def draw_optional[T](self, probability: float, value: T) -> T | None:
        """Return `value` with `probability`, and otherwise None."""
        return value if self.draw_bool(probability) else None

    def draw_ms(self, min_ms: int, max_ms: int) -> int:
        """Return a time in the range, rounded down to this seed's resolution but not below `min_ms`.

        A coarse resolution makes simultaneous events likely.
        """
        time_ms = self.randint(min_ms, max(min_ms, max_ms))
        return max(min_ms, time_ms // self._resolution_ms * self._resolution_ms)
