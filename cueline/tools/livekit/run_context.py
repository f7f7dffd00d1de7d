"""Implements the subset of LiveKit's `RunContext` interface that has an equivalent in Cueline."""

import asyncio
from collections.abc import Generator, Mapping
from typing import TYPE_CHECKING, Any, NoReturn

from cueline.tools.livekit.unsupported import reject_feature

if TYPE_CHECKING:
    from cueline.messages.speech import SpeechEnded
    from cueline.tools.context import ToolContextBase
    from cueline.tools.handles import SpeechHandle

_HELPER_STACK_LEVEL = 4
"""The tool's frame, counted from `reject_feature` through a helper function and an adapter's method."""


class ToolSpeechHandle:
    """Replaces LiveKit's `SpeechHandle`. Without a `handle`, it is already done."""

    def __init__(self, handle: SpeechHandle | None = None) -> None:
        self._handle = handle
        self._end_event: SpeechEnded | None = None

    def __await__(self) -> Generator[Any, None, ToolSpeechHandle]:
        yield from self.wait_for_playout().__await__()
        return self

    async def wait_for_playout(self) -> None:
        """Wait until the speech has finished or been interrupted."""
        if self._handle:
            self._end_event = await self._handle

    def done(self) -> bool:
        """Return whether the speech has ended."""
        return self._handle is None or self._handle.done()

    @property
    def interrupted(self) -> bool:
        """Whether the speech ended early. It is False until the handle has been awaited."""
        return self._end_event is not None and self._end_event.ending != "finished"

    def __getattr__(self, name: str) -> NoReturn:
        _reject_attribute("SpeechHandle.", name)


class ToolSession:
    """Replaces LiveKit's `AgentSession` for one tool call."""

    _drain_tasks: set[asyncio.Task[None]] = set()  # noqa: RUF012 - the event loop holds tasks only weakly

    def __init__(self, context: ToolContextBase) -> None:
        self._context = context
        self.is_reply_requested = False

    @property
    def userdata(self) -> Any:
        """The `userdata` of the Cueline session."""
        return self._context.userdata

    @userdata.setter
    def userdata(self, value: Any) -> None:
        self._context.session.userdata = value

    def say(self, text: str, *, allow_interruptions: bool = True, **options: object) -> ToolSpeechHandle:
        """Speak `text` before the reply to the tool's result. Unsupported `options` raise `TypeError`."""
        if options.get("add_to_chat_ctx") is True:
            del options["add_to_chat_ctx"]
        _reject_options("session.say", options)
        if not isinstance(text, str):
            reject_feature("session.say(<stream>)")
        return ToolSpeechHandle(self._context.say(text, interruptible=allow_interruptions is not False))

    def generate_reply(self, *, instructions: str = "", **options: object) -> ToolSpeechHandle:
        """Request a reply with `instructions`. Any `options` raise `TypeError`.

        The returned handle is already done: the reply follows the tool's result, so waiting would deadlock.
        """
        _reject_options("session.generate_reply", options)
        self.is_reply_requested = True
        self._context.reply(str(instructions or ""))
        return ToolSpeechHandle()

    def interrupt(self, **options: object) -> ToolSpeechHandle:
        """Stop the agent's speech. Any `options` raise `TypeError`."""
        _reject_options("session.interrupt", options)
        self._context.session.interrupt()
        return ToolSpeechHandle()

    def shutdown(self, *, drain: bool = True) -> None:
        """Close the session. With `drain`, do so only when it is idle."""
        session = self._context.session
        if not drain:
            session.close()
            return
        drain_task = asyncio.create_task(session.wait_idle())
        self._drain_tasks.add(drain_task)
        drain_task.add_done_callback(self._drain_tasks.discard)
        drain_task.add_done_callback(lambda _: session.close())

    def __getattr__(self, name: str) -> NoReturn:
        _reject_attribute("session.", name)


class ToolRunContext:
    """Replaces LiveKit's `RunContext` for one tool call."""

    def __init__(self, context: ToolContextBase, *, after_speech: bool) -> None:
        self._context = context
        self._session = ToolSession(context)
        self._after_speech = after_speech

    @property
    def cueline(self) -> ToolContextBase:
        """Cueline's own context for this tool call."""
        return self._context

    @property
    def session(self) -> ToolSession:
        """The replacement for LiveKit's `AgentSession`."""
        return self._session

    @property
    def userdata(self) -> Any:
        """The `userdata` of the Cueline session."""
        return self._context.userdata

    def disallow_interruptions(self) -> None:
        """Do nothing, because an interruption never cancels a write that has started."""

    async def wait_for_playout(self) -> None:
        """Return immediately with `after_speech=True`, which has done the waiting. Otherwise raise."""
        if not self._after_speech:
            reject_feature("wait_for_playout")

    async def update(self, message: object, **_options: object) -> None:
        """Report `message` to the model as progress. LiveKit's formatting options are ignored."""
        self._context.progress(str(message))

    def __getattr__(self, name: str) -> NoReturn:
        _reject_attribute("", name)


def _reject_options(method_name: str, options: Mapping[str, object]) -> None:
    for name in options:
        reject_feature(f"{method_name}({name}=...)", stacklevel=_HELPER_STACK_LEVEL)


def _reject_attribute(prefix: str, name: str) -> NoReturn:
    if name.startswith("_"):  # asyncio, copy and debuggers probe for private names.
        raise AttributeError(name)
    reject_feature(prefix + name, AttributeError, stacklevel=_HELPER_STACK_LEVEL)
