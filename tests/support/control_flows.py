"""Short sessions that each exercise one end-call, handoff or input decision of the ToolExecutor."""

import asyncio
from dataclasses import dataclass, field

from msgspec.structs import replace

from cueline import Agent, Handoff, HangUp, Session, Settings, ToolContext, Transfer, tool
from cueline.actors.tools.result_text import SESSION_RESTARTED
from cueline.providers.energy import EnergyVAD
from cueline.simulator.fakes import FakeTransport, FakeTTS, KeywordLLM, build_tool_call

TRANSFER_TARGET = "+15550100"
PIN = "8642"
IDLE_SETTINGS = Settings(idle_prompt_ms=3000, idle_hang_up_ms=3000)
_SETTLE_SECONDS = 10


class PhoneTransport(FakeTransport):
    """Records each `hang_up` as None and each `transfer` as its target, in `end_attempts`."""

    def __init__(self, transfer_seconds=1):
        super().__init__()
        self.end_attempts = []
        self._transfer_seconds = transfer_seconds

    async def hang_up(self):
        self.end_attempts.append(None)

    async def transfer(self, to):
        self.end_attempts.append(to)
        await asyncio.sleep(self._transfer_seconds)


@dataclass
class Backend:
    """The agents of the flows, and a record of their side effects."""

    payments: list[str] = field(default_factory=list)
    on_enter_count: int = 0

    def __post_init__(self):
        self.billing = Agent(name="billing", greeting="Billing here.", on_enter=self._count_on_enter)

    def create_agent(self, settings=None):
        tools = [self.end_call, self.transfer, self.hand_off, self.pay, self.ask_pin, self.ask_name]
        return Agent(tools=tools, handoffs=[self.billing], settings=settings or Settings())

    async def _count_on_enter(self, _session):
        self.on_enter_count += 1

    @tool(repeatable=True)
    async def end_call(self):
        return HangUp("Farewell.")

    @tool(repeatable=True)
    async def transfer(self):
        return Transfer(TRANSFER_TARGET, "Connecting.")

    @tool(repeatable=True)
    async def hand_off(self):
        return Handoff(self.billing)

    @tool(confirm="Pay now?")
    async def pay(self):
        self.payments.append("confirmed")
        return "Paid."

    @tool
    async def ask_pin(self, ctx: ToolContext):
        self.payments.append(await ctx.keypad("PIN?", digits=len(PIN), wait=8, or_fail="No PIN."))
        return "Paid."

    @tool
    async def ask_name(self, ctx: ToolContext):
        self.payments.append(await ctx.run(Agent(greeting="Name?")))
        return "Paid."


class RetryingLLM(KeywordLLM):
    """Repeats a tool call that a crash has dropped, as the tool message invites it to."""

    def get_response(self, request):
        messages = [message for message in request.messages if message.status != "not_run"]
        was_dropped = any(SESSION_RESTARTED in message.content for message in request.messages)
        return super().get_response(replace(request, messages=tuple(messages)) if was_dropped else request)


def create_session(agent, transport, **options):
    """Return a session that is not entered yet. Its LLM calls the tool NAME on the turn "Run NAME."."""
    tool_names = ("end_call", "transfer", "hand_off", "pay", "ask_pin", "ask_name")
    responses = {f"Run {name}.": build_tool_call(name) for name in tool_names}
    responses["Ada"] = build_tool_call("finish", value="Ada")
    responses["Yes"] = build_tool_call("pay")
    defaults = {"stt": transport.stt, "llm": RetryingLLM(responses), "tts": FakeTTS(), "vad": EnergyVAD()}
    return Session(agent, transport, **defaults | options)


async def run_flow(flow_name, backend, transport, *, instrument=None, **options):
    """Run the flow until the session has settled, close the session, and return it."""
    agent = backend.create_agent(IDLE_SETTINGS if flow_name == "idle" else None)
    session = create_session(agent, transport, **options)
    session.instrument = instrument
    async with session:
        await _start_flow(flow_name, session, transport, backend)
        await asyncio.sleep(2 * _SETTLE_SECONDS)
    return session


async def _start_flow(flow_name, session, transport, backend):
    match flow_name:
        case "idle":
            pass
        case "application_hang_up":
            session.hang_up("Farewell.")
        case "uninterruptible_transfer":
            session.transfer(TRANSFER_TARGET, "Connecting.", interruptible=False)
        case "application_handoff":
            session.hand_off(backend.billing)
        case "dtmf":
            session.send_text("Run ask_pin.")
            await asyncio.sleep(5)
            await transport.send_dtmf(PIN)
        case "dtmf_timeout":
            session.send_text("Run ask_pin.")
        case "sub_agent":
            session.send_text("Run ask_name.")
            await asyncio.sleep(_SETTLE_SECONDS)
            session.send_text("Ada.")
        case _:
            session.send_text(f"Run {flow_name}.")
