"""Runs LiveKit's `AgentServer`, which dispatches the jobs, and drains it on a signal."""

import argparse
import asyncio
import functools
import logging
import re
import signal
import sys
from contextlib import suppress

from cueline.cli.livekit.job import JobHandler
from cueline.console import start_logging
from cueline.extras import require_extra

with require_extra("livekit"):
    from livekit.agents import AgentServer, JobContext, JobExecutorType, JobProcess, JobRequest, Plugin
    from livekit.agents.telemetry.trace_types import ATTR_ERROR_TYPE, ATTR_LK_ERROR

_PROCESS_START_TIMEOUT_SECONDS = 3600  # a first run downloads and converts models
# Added to the warm-up agent's `close_ms`, since an agent factory may set a longer one for a session.
_PROCESS_SHUTDOWN_MARGIN_SECONDS = 110
_HTTP_STATUS = re.compile(r"(\d{3}), message=")  # the start of str(aiohttp.ClientResponseError)


def run_worker(args: argparse.Namespace) -> None:
    """Register with LiveKit, and run jobs until SIGTERM or SIGINT has drained the worker."""
    _configure_livekit_logging(verbose=args.verbose)
    job_handler = JobHandler(args)
    # Threads share the local models, but a plugin object keeps the connections of the first job that uses it.
    uses_processes = args.processes or bool(Plugin.registered_plugins)
    if not uses_processes:
        asyncio.run(job_handler.load_all_providers())
    server = AgentServer(
        job_executor_type=JobExecutorType.PROCESS if uses_processes else JobExecutorType.THREAD,
        setup_fnc=functools.partial(_initialize_process, args) if uses_processes else None,
        # A SIGTERM to the process group would kill a fork server, and its jobs with it.
        multiprocessing_context="spawn",
        num_idle_processes=1,
        initialize_process_timeout=_PROCESS_START_TIMEOUT_SECONDS,
        shutdown_process_timeout=job_handler.close_timeout_seconds + _PROCESS_SHUTDOWN_MARGIN_SECONDS,
        load_threshold=args.max_load,
        host=args.health_host,
        port=args.health_port,
    )
    server.rtc_session(
        _handle_job_in_process if uses_processes else job_handler.handle_job,
        agent_name=args.name,
        on_request=_JobLimiter(server, args.max_calls).handle_request,
    )
    executor_name = "process" if uses_processes else "thread"
    registration_message = f"Registered with LiveKit. Each call gets a {executor_name}."
    server.on("worker_registered", lambda: _print_status(registration_message))
    asyncio.run(_run_until_signalled(server, args.drain))


class _JobLimiter:
    """Accepts job requests while fewer than `max_calls` jobs are starting or running."""

    def __init__(self, server: AgentServer, max_calls: int) -> None:
        self._server = server
        self._max_calls = max_calls
        self._starting_job_ids: set[str] = set()

    async def handle_request(self, request: JobRequest) -> None:
        active_job_ids = {job_info.job.id for job_info in self._server.active_jobs}
        if len(self._starting_job_ids | active_job_ids) >= self._max_calls:
            await request.reject(terminate=False)  # LiveKit then offers the job to another worker
            return
        self._starting_job_ids.add(request.id)
        try:
            await request.accept()
        finally:
            self._starting_job_ids.discard(request.id)


def _initialize_process(args: argparse.Namespace, process: JobProcess) -> None:
    start_logging(verbose=args.verbose)
    job_handler = JobHandler(args)
    process.userdata[JobHandler] = job_handler
    asyncio.run(job_handler.load_builtin_providers())


async def _handle_job_in_process(ctx: JobContext) -> None:
    await ctx.proc.userdata[JobHandler].handle_job(ctx)


async def _run_until_signalled(server: AgentServer, drain_seconds: int) -> None:
    """The first signal starts draining `server`. A second signal, or `drain_seconds`, closes it."""
    loop = asyncio.get_running_loop()
    signal_queue = asyncio.Queue[None]()
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: loop.call_soon_threadsafe(signal_queue.put_nowait, None))

    async def wait_for_task_or_signal(task: asyncio.Task[None]) -> None:
        signal_task = asyncio.create_task(signal_queue.get())
        await asyncio.wait((task, signal_task), return_when=asyncio.FIRST_COMPLETED)

    server_task = asyncio.create_task(server.run())
    try:
        await wait_for_task_or_signal(server_task)
        if server_task.done():
            server_task.result()
        drain_task = asyncio.create_task(_drain_server(server, drain_seconds))
        await wait_for_task_or_signal(drain_task)
        drain_task.cancel()
    finally:
        await server.aclose()


async def _drain_server(server: AgentServer, drain_seconds: int) -> None:
    _print_status(f"Taking no more calls. Live ones have {drain_seconds} s, or until the next signal.")
    with suppress(TimeoutError):
        await server.drain(drain_seconds)


class _ErrorCauseFormatter(logging.Formatter):
    """Appends the HTTP status or the exception type. The exception's text may contain a token."""

    def format(self, record: logging.LogRecord) -> str:
        message = f"{record.levelname}: {record.getMessage()}"
        cause = _get_error_cause(record)
        return f"{message} ({cause})" if cause else message


def _get_error_cause(record: logging.LogRecord) -> str | None:
    # LiveKit passes these two attributes as `extra`, so most records have neither.
    if status_match := _HTTP_STATUS.match(str(getattr(record, ATTR_LK_ERROR, ""))):
        return f"HTTP {status_match[1]}"
    if record.exc_info and record.exc_info[0]:
        return record.exc_info[0].__name__
    return getattr(record, ATTR_ERROR_TYPE, None)


def _configure_livekit_logging(*, verbose: bool) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_ErrorCauseFormatter())
    livekit_logger = logging.getLogger("livekit")
    livekit_logger.addHandler(handler)
    # The native SDK logs warnings even in healthy sessions.
    livekit_logger.setLevel(logging.INFO if verbose else logging.ERROR)
    livekit_logger.getChild("agents").setLevel(logging.INFO if verbose else logging.WARNING)
    livekit_logger.propagate = False


def _print_status(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
