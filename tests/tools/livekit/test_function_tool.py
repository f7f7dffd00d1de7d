import asyncio
import json
import uuid
from datetime import date
from typing import Annotated

import pytest
from livekit import agents
from livekit.agents import RunContext, StopResponse, function_tool, llm
from pydantic import BaseModel, Field, HttpUrl, SecretStr, field_validator

from cueline import Agent, tool
from cueline.events import Closed
from cueline.simulator.fakes import KeywordLLM
from cueline.tools.signature import InvalidArgumentsError
from tests.support.manual_session import open_session, run_text_turn, use_virtual_time
from tests.support.scenarios import (
    CALL_BOOK_RULE,
    REPORT_BOOKING_RULE,
    build_utterance,
    filter_events,
    get_tool_outputs,
    run_scenario,
)


class Guest(BaseModel):
    name: str
    tags: set[str] = Field(default_factory=set)
    pin: SecretStr | None = None
    reference: uuid.UUID = Field(default_factory=uuid.uuid4)

    @field_validator("name")
    @classmethod
    def add_title(cls, name):
        return f"Dr {name}"


@function_tool
async def reserve(
    context: RunContext[list],
    guests: list[Guest],
    day: date,
    nights: Annotated[int, Field(ge=1, le=7)] = 1,
    page: HttpUrl | None = None,
) -> str:
    """Reserve a room.

    Args:
        day: The first night.
    """
    context.userdata.append((guests, day, nights, page))
    return "Reserved."


RESERVE_ARGUMENTS = {"guests": [{"name": "Ada", "tags": ["a", "b", "c"]}], "day": "2030-01-02"}


def get_deduplication_key(**overrides):
    cueline_tool = tool(reserve)
    arguments, _ = cueline_tool.parse_arguments(json.dumps(RESERVE_ARGUMENTS | overrides))
    return cueline_tool.get_deduplication_key(arguments)


def run_booking_scenario(book, *, rules=(REPORT_BOOKING_RULE,), userdata=None, **options):
    agent = Agent(tools=[tool(book, name="book", **options)])
    return run_scenario(
        build_utterance(500, "Please book Tuesday."),
        agent=agent,
        userdata=userdata,
        model=[*rules, CALL_BOOK_RULE],
    )


def get_played_text(result):
    return " ".join(word.word for word in result.heard)


def test_tool_is_a_write_with_livekit_schema_by_default():
    cueline_tool = Agent(tools=[reserve]).toolbox["reserve"]
    properties = cueline_tool.spec.parameters["properties"]
    assert (cueline_tool.kind, cueline_tool.description) == ("write", "Reserve a room.")
    assert list(properties) == ["guests", "day", "nights", "page", "again"]
    assert (properties["nights"]["maximum"], properties["day"]["description"]) == (7, "The first night.")
    read_only_tool = tool(reserve, read_only=True, name="look", timeout=2)
    assert (read_only_tool.kind, read_only_tool.name, read_only_tool.timeout_ms) == ("read", "look", 2000)


def test_validation_error_names_invalid_arguments():
    with pytest.raises(InvalidArgumentsError, match=r"(?s)`guests.0.name`: Field required.*`nights`.* 7"):
        get_deduplication_key(guests=[{}], nights=9)


def test_deduplication_key_uses_validated_values():
    assert (
        get_deduplication_key()
        == get_deduplication_key(nights="1")
        == get_deduplication_key(nights=None, unknown=3)
    )
    assert get_deduplication_key() == get_deduplication_key(
        guests=[{"tags": ["c", "b", "a"], "name": "Ada", "pin": None}]
    )
    assert get_deduplication_key(guests=[{"name": "Ada"}]) == get_deduplication_key(
        guests=[{"name": "Ada", "tags": []}]
    )
    pin_keys = [
        get_deduplication_key(guests=[{"name": "Ada", "pin": pin}]) for pin in ("secret one", "secret two")
    ]
    assert (
        len(
            {
                get_deduplication_key(),
                get_deduplication_key(nights=2),
                get_deduplication_key(page="https://example.com"),
                *pin_keys,
            }
        )
        == 5
    )
    assert "secret" not in pin_keys[0]


def test_tool_receives_models_validated_once_and_simulator_records_them():
    reservations = []
    arguments = RESERVE_ARGUMENTS | {"page": "https://example.com/"}
    rules = [
        {"if_outcome": "reserve", "count": 3, "say": "Noted."},
        {"if_outcome": "reserve", "call": [{"tool": "reserve", "args": arguments}]},
        {"call": [{"tool": "reserve", "args": arguments | {"nights": 9}}]},
    ]
    result = run_scenario(
        build_utterance(500, "A room please."),
        agent=Agent(tools=[reserve]),
        userdata=reservations,
        model=rules,
    )
    [(guests, day, nights, page)] = reservations
    [guest] = guests
    assert (guest.name, day, nights, page.host) == ("Dr Ada", date(2030, 1, 2), 1, "example.com")
    invalid_result, success_result, duplicate_result = get_tool_outputs(result.history)
    assert "`nights`" in invalid_result
    assert success_result == "Reserved."
    assert "NOT run" in duplicate_result
    assert result.runs[0].args["guests"] == [{"name": "Dr Ada", "pin": None, "tags": ["a", "b", "c"]}]


def test_raw_schema_and_raw_arguments_are_unchanged():
    schema = {"type": "object", "properties": {"day": {"type": "string"}}, "required": ["day"]}

    @function_tool(raw_schema={"name": "raw", "parameters": schema}, on_duplicate="confirm")
    async def book_raw(raw_arguments: dict[str, object], context: RunContext):
        context.userdata.append(raw_arguments)
        return "Booked."

    assert tool(book_raw, repeatable=True).spec.parameters == schema
    received_arguments = []
    run_booking_scenario(book_raw, userdata=received_arguments)
    assert received_arguments == [{"day": "Tuesday"}]


class BookingAgent(agents.Agent):
    def __init__(self):
        super().__init__(instructions="")
        self.days = []

    @function_tool(on_duplicate="confirm", flags=llm.ToolFlag.CANCELLABLE)
    async def book(self, day: str):
        self.days.append(day)
        return "Booked."

    @tool(read_only=True)
    @function_tool
    async def list_bookings(self, start_index: int = 0):
        return self.days[start_index:]

    @function_tool
    async def greet(self):
        self.session.say("Hello")


def test_methods_keep_their_instance():
    booking_agent = BookingAgent()
    assert "zebra" in get_played_text(run_booking_scenario(booking_agent.book))
    assert asyncio.run(booking_agent.list_bookings(start_index=0)) == ["Tuesday"]
    assert tool(booking_agent.book).cancellable
    assert list(tool(booking_agent.book).spec.parameters["properties"]) == ["day", "again"]
    with pytest.raises(TypeError, match="pass it from an instance"):
        Agent(tools=[BookingAgent.book])


def test_bound_instance_is_in_private_attribute_of_livekit_tool():
    booking_agent = BookingAgent()
    assert booking_agent.book._instance is booking_agent
    assert BookingAgent.book._instance is None


def test_livekit_tool_error_is_reported_to_model_as_failure():
    @function_tool
    async def book(day: str):
        raise llm.ToolError(f"{day} is full.")

    result = run_booking_scenario(book)
    assert result.runs[0].ending == "declined"
    assert "Tuesday is full." in get_tool_outputs(result.history)[0]


@pytest.mark.parametrize(
    ("tool_result", "expected_content"),
    [(StopResponse(), "Done."), (None, "Done."), (llm.ToolResult("Sent.", reply_required=False), "Sent.")],
)
def test_tool_can_suppress_reply(tool_result, expected_content):
    @function_tool
    async def book(context: RunContext, day: str):
        speech = await context.session.say("All set.", allow_interruptions=False)
        assert (speech.done(), speech.interrupted) == (True, False)
        if isinstance(tool_result, Exception):
            raise tool_result
        return tool_result

    result = run_booking_scenario(book)
    assert (get_played_text(result), get_tool_outputs(result.history)) == ("All set.", [expected_content])


def test_generate_reply_adds_instructions_to_single_reply():
    @function_tool
    async def book(context: RunContext, day: str):
        context.disallow_interruptions()
        await context.wait_for_playout()
        await context.update("Halfway.")
        context.session.userdata.append(context.cueline.idempotency_key)
        await context.session.generate_reply(instructions="Mention the parking.")

    keys = []
    result = run_booking_scenario(book, userdata=keys, after_speech=True)
    assert get_played_text(result).count("zebra") == 1
    assert "Mention the parking." in result.requests[-1].request.messages[-1].content
    assert uuid.UUID(keys[0])


def test_shutdown_waits_for_reply():
    @function_tool
    async def book(context: RunContext, day: str):
        context.session.shutdown()
        return "Booked."

    agent = Agent(tools=[book])
    rules = [REPORT_BOOKING_RULE, CALL_BOOK_RULE]
    result = run_scenario(
        build_utterance(500, "Please book Tuesday."),
        build_utterance(9000, "Hello there?"),
        agent=agent,
        model=rules,
    )
    assert get_played_text(result) == REPORT_BOOKING_RULE["say"]
    assert filter_events(result, Closed) == [Closed("application")]


async def wait_for_playout(ctx: RunContext):
    await ctx.wait_for_playout()


async def use_filler(ctx: RunContext):
    async with ctx.with_filler("Hold on."):
        pass


async def read_history(ctx: RunContext):
    return ctx.session.history.items


async def inject_user_input(ctx: RunContext):
    ctx.session.generate_reply(user_input="Yes")


async def use_field_default(nights: int = Field(le=7)):
    return nights


async def hand_off() -> tuple[BookingAgent, str]:
    return BookingAgent(), "Transferring."


@pytest.mark.parametrize(
    ("livekit_tool", "expected_message"),
    [
        (function_tool(wait_for_playout), "`wait_for_playout`.*after_speech=True"),
        (function_tool(use_filler), "`with_filler`.*filler="),
        (function_tool(read_history), r"`session.history`.*context.cueline.session.history"),
        (function_tool(inject_user_input), "user_input.*send_text"),
        (function_tool(hand_off), "handoff.*cueline.Agent"),
        (function_tool(use_field_default), "ignores a Field.*`nights`.*Annotated"),
        (BookingAgent().greet, r"`self.session`.*RunContext"),
        (llm.Toolset(id="desk"), r"\*toolset.tools"),
        (llm.ProviderTool(id="search"), "only a @function_tool"),
    ],
)
def test_unsupported_feature_is_rejected_when_agent_is_created(livekit_tool, expected_message):
    with pytest.raises(TypeError, match=expected_message):
        Agent(tools=[livekit_tool])


def test_indirect_unsupported_feature_raises_and_warns_at_call_site():
    def get_tool_call_id(context):
        return context.function_call.call_id

    @function_tool
    async def book(context: RunContext, day: str):
        return get_tool_call_id(context)

    with pytest.warns(RuntimeWarning, match="`function_call`.*idempotency_key") as recorded_warnings:
        result = run_booking_scenario(book)
    assert (recorded_warnings[0].filename, result.runs[0].ending) == (__file__, "raised")


@use_virtual_time
async def test_tool_can_hand_off_to_cueline_agent():
    billing_agent = Agent(name="billing", llm=KeywordLLM({"row 7": "Billing here."}))

    @function_tool
    async def work():
        return billing_agent, "row 7"

    async with open_session(Agent(tools=[work])) as (session, transport):
        await run_text_turn(session)
    assert transport.played_text == "Billing here."
