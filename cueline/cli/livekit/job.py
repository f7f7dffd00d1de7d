"""Runs each LiveKit job as a session with the agent from an agent file."""

import argparse
import asyncio
import functools
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress

from loguru import logger

from cueline.actors.protocols import Loadable
from cueline.adapters.livekit import LiveKitTransport, NoCallerError
from cueline.agent_file import AgentFile
from cueline.cli import provider_options, recording_options
from cueline.events import ErrorOccurred
from cueline.extras import require_extra
from cueline.runtime.log import log_failure
from cueline.session import Session
from cueline.session.providers import SessionProviders
from cueline.tools.signature import get_parameters

with require_extra("livekit"):
    from livekit.agents import JobContext
    from livekit.agents.utils.aio import cancel_and_wait


class JobHandler:
    """Holds the agent file and the providers that all jobs in one process share.

    Create it on the main thread, since LiveKit allows a plugin to be imported only there.
    """

    def __init__(self, args: argparse.Namespace) -> None:
        self._agent_file = AgentFile(args.agent)
        self._get_providers = functools.cache(
            functools.partial(provider_options.create_providers, args, self._agent_file)
        )
        self._recording_options = recording_options.get_session_options(args)
        self._warmup_agent = asyncio.run(self._agent_file.build_warmup_agent("ctx", "room"))
        self._default_providers = self._get_providers(self._warmup_agent.settings.language.code)
        self.close_timeout_seconds = self._warmup_agent.settings.close_ms / 1000

    async def load_all_providers(self) -> None:
        """Load the providers for the warm-up agent's language."""
        await SessionProviders(self._warmup_agent, **self._default_providers).load(())

    async def load_builtin_providers(self) -> None:
        """Load only Cueline's own providers, and no fallbacks.

        Other providers may bind to the event loop that loads them, so the session loads those on its loop.
        """
        for configured in self._default_providers.values():
            provider = configured[0] if isinstance(configured, list | tuple) else configured
            module_name = type(provider).__module__
            is_builtin = module_name.startswith("cueline.") and "livekit" not in module_name
            if is_builtin and isinstance(provider, Loadable):
                with suppress(Exception):  # the session retries the load, and then tries the fallbacks
                    await provider.load()

    async def handle_job(self, ctx: JobContext) -> None:
        """Connect to the job's room, and start its session in a task. This is the job's entrypoint."""
        # By default, a job on LiveKit Cloud uploads its log when it ends.
        ctx.init_recording({"audio": False, "traces": False, "logs": False, "transcript": False})
        await ctx.connect()
        # On shutdown, LiveKit waits 15 s before it cancels an entrypoint, but runs callbacks immediately.
        session_task = asyncio.create_task(self._run_job(ctx))

        async def cancel_session() -> None:
            await cancel_and_wait(session_task)

        ctx.add_shutdown_callback(cancel_session)
        _defer_shutdown_callbacks(ctx, session_task)

    async def _run_job(self, ctx: JobContext) -> None:
        try:
            await self._run_session(ctx)
        except NoCallerError as error:
            logger.info("Room {}: {}", ctx.job.room.name, error)
        except Exception as error:
            logger.error("Room {}: {}", ctx.job.room.name, str(error) or repr(error))
            log_failure("The call failed", error, "DEBUG")
        finally:
            ctx.shutdown("the call ended")

    async def _run_session(self, ctx: JobContext) -> None:
        transport = LiveKitTransport(ctx.room)
        async with AsyncExitStack() as exit_stack:
            start_task = asyncio.create_task(self._start_session(ctx, transport, exit_stack))
            hang_up_task = asyncio.create_task(transport.wait_for_hang_up())
            try:
                await asyncio.wait((start_task, hang_up_task), return_when=asyncio.FIRST_COMPLETED)
            finally:
                await cancel_and_wait(start_task, hang_up_task)
            if start_task.cancelled():
                raise NoCallerError("the caller left before the session started")
            session = start_task.result()
            async for event in session.events():
                if isinstance(event, ErrorOccurred):
                    logger.error("Room {}: {}: {}", ctx.job.room.name, event.source, event.message)

    async def _start_session(
        self, ctx: JobContext, transport: LiveKitTransport, exit_stack: AsyncExitStack
    ) -> Session:
        # Enter the transport concurrently with the agent factory, since the factory may dial the caller.
        enter_task = asyncio.create_task(exit_stack.enter_async_context(transport))
        try:
            agent = await self._agent_file.build_agent(ctx=ctx, room=ctx.room)
            await enter_task
        finally:
            await cancel_and_wait(enter_task)
        providers = self._get_providers(agent.settings.language.code)
        session = Session(agent, transport, call_id=transport.call_id, **providers, **self._recording_options)
        return await exit_stack.enter_async_context(session)


def _defer_shutdown_callbacks(ctx: JobContext, session_task: asyncio.Task[None]) -> None:
    """Make each shutdown callback that is added from now on wait for `session_task`, and log its errors.

    LiveKit runs the callbacks concurrently and stops at the first error, which could abort a running write.
    """
    add_shutdown_callback = ctx.add_shutdown_callback

    def add_deferred_callback(callback: Callable[..., Awaitable[None]]) -> None:
        async def run_after_session(reason: str) -> None:
            await asyncio.wait([session_task])
            accepts_reason = any(
                parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
                for parameter in get_parameters(callback).values()
            )
            try:
                await (callback(reason) if accepts_reason else callback())
            except Exception as error:
                log_failure("A shutdown callback failed", error)

        add_shutdown_callback(run_after_session)

    ctx.add_shutdown_callback = add_deferred_callback  # type: ignore[method-assign]
