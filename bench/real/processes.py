"""Runs a measurement in a new process, so that it inherits no memory, cache or loaded model."""

import asyncio
import multiprocessing
from collections.abc import Callable, Coroutine
from concurrent.futures import ProcessPoolExecutor
from typing import Any


def run_in_subprocess[*Args, T](function: Callable[[*Args], Coroutine[Any, Any, T]], *arguments: *Args) -> T:
    """Await `function(*arguments)` in a spawned process, and return its result."""
    with ProcessPoolExecutor(max_workers=1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_run_coroutine_function, function, arguments).result()


def _run_coroutine_function[T](
    function: Callable[..., Coroutine[Any, Any, T]], arguments: tuple[Any, ...]
) -> T:
    return asyncio.run(function(*arguments))
