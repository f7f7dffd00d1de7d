"""The five runtime configurations, and how to start a process in the environment of each."""

import json
import os
import subprocess
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

DEFAULT_PEERS = ("livekit", "pipecat")
PEERS = ("livekit", "livekit_tuned", "pipecat", "pipecat_tuned")
CONFIGURATIONS = ("cueline", *PEERS)
HARNESS_ONLY = "null"

REPOSITORY_ROOT = Path(__file__).parents[2]
_PACKAGE_NAMES = {"cueline": "cueline", "livekit": "livekit-agents", "pipecat": "pipecat-ai"}
# The imports that an application needs to build an agent. `import pipecat` alone loads almost nothing.
_IMPORT_STATEMENTS = {
    "cueline": "from cueline import Agent, Session, tool",
    "livekit": "from livekit.agents import Agent, AgentSession, function_tool",
    "pipecat": (
        "import pipecat.pipeline.worker, pipecat.workers.runner, pipecat.transports.base_transport, "
        "pipecat.processors.aggregators.llm_response_universal, pipecat.services.llm_service, "
        "pipecat.services.stt_service, pipecat.services.tts_service"
    ),
}
_DEFAULT_TIMEOUT_SECONDS = 600
_MAX_STDERR_CHARS = 4000


class TrialError(Exception):
    """A subprocess of the benchmark exited with a non-zero status."""


@dataclass(frozen=True)
class TrialOptions:
    """The options of every worker. The field names are command-line options and keys in saved results."""

    phrases: str
    seed: int
    at_once: int
    window: int


def get_runtime_name(configuration: str) -> str:
    """Return `configuration` without its `_tuned` suffix."""
    return configuration.partition("_")[0]


def get_interpreter_path(configuration: str) -> Path:
    """Return the Python executable of a peer's environment, or else the current one."""
    runtime_name = get_runtime_name(configuration)
    if runtime_name in DEFAULT_PEERS:
        return REPOSITORY_ROOT / ".bench" / runtime_name / "bin/python"
    return Path(sys.executable)


def _run_python(
    configuration: str, arguments: list[str], timeout_seconds: float = _DEFAULT_TIMEOUT_SECONDS
) -> str:
    """Run Python in the environment of `configuration`, and return the last line of its stdout."""
    # An installed package ships with bytecode, so a checkout must be allowed to write its own.
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    process = subprocess.run(
        [str(get_interpreter_path(configuration)), *arguments],
        cwd=REPOSITORY_ROOT,
        env=environment,
        capture_output=True,
        text=True,
        timeout=timeout_seconds,
    )
    if process.returncode:
        stderr_tail = process.stderr[-_MAX_STDERR_CHARS:]
        raise TrialError(f"{configuration} failed with status {process.returncode}:\n{stderr_tail}")
    return process.stdout.splitlines()[-1]


def get_package_version(configuration: str) -> tuple[str, str]:
    """Return the name and the installed version of the runtime's package."""
    package_name = _PACKAGE_NAMES[get_runtime_name(configuration)]
    code = f"from importlib.metadata import version; print(version({package_name!r}))"
    return package_name, _run_python(configuration, ["-c", code])


def measure_import_ms(configuration: str) -> float:
    """Return the time to import the runtime in a new process."""
    statement = _IMPORT_STATEMENTS[get_runtime_name(configuration)]
    code = (
        f"from time import perf_counter; start = perf_counter(); {statement}; print(perf_counter() - start)"
    )
    return 1000 * float(_run_python(configuration, ["-c", code]))


def run_worker(
    configuration: str,
    options: TrialOptions,
    *arguments: str,
    timeout_seconds: float = _DEFAULT_TIMEOUT_SECONDS,
) -> dict[str, Any]:
    """Run `bench.peers.worker` with `arguments` and `options`, and return its results by trial name."""
    option_arguments = [f"--{name.replace('_', '-')}={value}" for name, value in asdict(options).items()]
    command = ["-m", "bench.peers.worker", configuration, *arguments, *option_arguments]
    results: dict[str, Any] = json.loads(_run_python(configuration, command, timeout_seconds))
    return results
