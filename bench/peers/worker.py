"""Runs trials on one configuration in this process, and prints their samples as JSON.

`python -m bench peers` starts this module in each runtime's environment. It can also be run under a profiler.
"""

import argparse
import asyncio
import json
import os
import sys
from contextlib import AsyncExitStack
from dataclasses import asdict
from typing import Any

from bench.peers import trials
from bench.peers.configurations import CONFIGURATIONS, HARNESS_ONLY
from bench.peers.drivers import load_driver
from bench.peers.harness.session import run_scripts
from bench.peers.options import add_trial_options, parse_positive_int
from bench.peers.scenarios import WARM_UP_SCRIPT, ScriptGenerator


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.peers.worker", description=__doc__)
    parser.add_argument(
        "configuration", choices=[*CONFIGURATIONS, HARNESS_ONLY], help=f"{HARNESS_ONLY} runs only the harness"
    )
    parser.add_argument("trials", nargs="+", choices=[*trials.LATENCY_TRIALS, "interrupt", "hop", "load"])
    add_trial_options(parser)
    parser.add_argument("--calls", type=parse_positive_int, default=100, help="sessions in the load trial")
    parser.add_argument(
        "--abandon", action="store_true", help="exit without closing the load trial's sessions"
    )
    return parser.parse_args()


async def _run_trials(options: argparse.Namespace) -> None:
    driver = load_driver(options.configuration)
    generator = ScriptGenerator(options.phrases, options.seed)
    await run_scripts(driver, [WARM_UP_SCRIPT], concurrency=1)
    results: dict[str, Any] = {}
    async with AsyncExitStack() as stack:
        for trial_name in options.trials:
            match trial_name:
                case "interrupt":
                    results[trial_name] = await trials.run_interrupt_trial(driver)
                case "hop":
                    results[trial_name] = await trials.run_hop_trial(driver)
                case "load":
                    load_result = await trials.run_load_trial(
                        driver, generator, stack, session_count=options.calls, window_seconds=options.window
                    )
                    results[trial_name] = asdict(load_result)
                case _:
                    results[trial_name] = await trials.run_latency_trial(
                        driver, generator, trial_name, concurrency=options.at_once
                    )
        print(json.dumps(results), flush=True)
        if options.abandon:
            sys.stderr.flush()
            os._exit(0)


if __name__ == "__main__":
    # Both are read at import. ONNX Runtime would upload telemetry, and idle OpenBLAS threads would spin.
    os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENBLAS_NUM_THREADS="1")
    arguments = _parse_arguments()
    if "load" in arguments.trials:
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    asyncio.run(_run_trials(arguments))
