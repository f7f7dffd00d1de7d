"""The scenario format, its expectations and the `simulate` command."""

import pytest

from cueline import Agent, ToolContext
from cueline.simulator import ScenarioError, parse_scenario, simulate
from tests.support.commands import run_cli
from tests.support.paths import SCENARIO_DIRECTORY
from tests.support.scenarios import build_utterance, get_word_start_ms, run_scenario

UNTIMED_SCENARIO = """
greeting = "Welcome to the shop, where the greeting goes on for quite a while."
caller = [
    { says = "A pizza." },
    { says = "Another pizza." },
    { says = "Pay." },
    { after = "pay now", says = "Yes." },
]
keys = [{ after = "your PIN", press = "1234" }]
tools.add = { repeatable = true, takes = 9000 }
tools.pay = { confirm = "Pay now?", keypad = "Your PIN.", digits = 4, returns = "Paid with {answer}." }
model = [
    { if_result = "pay", if_output = "with 1234", say = "All paid." },
    { if_caller = "pizza", call = [{ tool = "add" }], then = "Anything else?" },
    { if_caller = "pay", call = [{ tool = "pay" }] },
]
expect = { runs = { add = 2, pay = 1 }, turns = 4, heard_once = ["quite a while", "all paid"] }
"""


def test_untimed_inputs_wait_for_their_start_conditions():
    result = simulate(parse_scenario(UNTIMED_SCENARIO)).check()
    assert result.transcript.count("Anything else?") == 2
    assert not any(word.cut for word in result.heard)
    assert get_word_start_ms(result, "paid") > 30_000
    assert "caller  Another pizza." in str(result)


def test_unmet_start_condition_is_reported():
    result = simulate(parse_scenario('caller = [{ says = "Hi." }, { after = "zebra", says = "Bye." }]'))
    assert result.problems == [
        "the caller never said 'Bye.': when the call ended, the agent had not said 'zebra'"
    ]


def test_idempotency_keys_differ_unless_call_id_is_equal():
    async def book(ctx: ToolContext) -> None:
        pass

    def get_idempotency_key(**options):
        model = [{"call": [{"tool": "book"}], "then": "Done."}]
        return (
            run_scenario(build_utterance(0, "Book."), agent=Agent(tools=[book]), model=model, **options)
            .runs[0]
            .idempotency_key
        )

    assert get_idempotency_key(call_id=None) != get_idempotency_key(call_id=None)
    assert get_idempotency_key(call_id="7") == get_idempotency_key(call_id="7")


@pytest.mark.parametrize(
    "expectation",
    [
        'said_by = { "go on" = "billing" }',
        'said_by = { "zebra" = "main" }',
        'last_agent = "billing"',
        'closed = "idle"',
        "closed_within = [0, 1000]",
        'transferred_to = "+15550100"',
        'requests_lack = ["hello"]',
        'last_request_has = ["zebra"]',
        'last_request_lacks = ["hello"]',
    ],
)
def test_unmet_expectation_is_reported_by_key(expectation):
    scenario = parse_scenario(f'caller = [{{ says = "Hello." }}]\n[expect]\n{expectation}')
    [problem] = simulate(scenario).problems
    assert problem.startswith(expectation.split()[0])


@pytest.mark.parametrize(
    ("text", "error_pattern"),
    [
        ('tools.a.hand_off = "nobody"', "no agent `nobody`"),
        ('agents.main.handoffs = ["nobody"]', "no agent `nobody`"),
        ('agents.main.tools = ["nothing"]', "no agent has a tool `nothing`"),
        ('agents.a = {}\nmodel = [{ if_agent = "b" }]', "no agent `b`"),
        ('tools.a = { hang_up = true, transfer = "+1555" }', "only one of"),
        ('app = [{ at = 0, goodbye = "Bye." }]', "`goodbye` needs"),
        ('tools.a = { read_only = true, confirm = "Sure?" }', "nothing to confirm"),
        ('keys = [{ at = 0, press = "12x" }]', "'x', which is not a DTMF digit"),
        ('caller = [{ at = 0, after = "hi", says = "Hi." }]', "either `at` or `after`"),
        ('tools.pay = {}\nmodel = [{ if_outcome = "Pay" }]', "no agent has a tool `Pay`"),
        ("tools.pay = {}\nexpect.runs = { pya = 0 }", "no agent has a tool `pya`"),
        ("hang_up_at =\u00a05", r"line 1.*'hang_up_at =\\xa05'"),
        ('fault = [{ in = "llm", kind = "refusal" }]', "can only be"),
    ],
)
def test_invalid_scenario_error_states_cause(text, error_pattern):
    with pytest.raises(ScenarioError, match=error_pattern):
        simulate(parse_scenario(text))


def test_simulate_command_searches_directory_prints_conversation_and_writes_trace(tmp_path):
    (tmp_path / "nested").mkdir()
    assert "no .toml file" in run_cli("simulate", tmp_path).stderr
    (tmp_path / "nested" / "one.toml").write_text(
        (SCENARIO_DIRECTORY / "handoff-during-thanks.toml").read_text()
    )
    process = run_cli("simulate", tmp_path, "--show", "--trace", tmp_path / "traces")
    assert process.returncode == 0
    assert "handed  to aftercare" in process.stdout
    [trace_path] = (tmp_path / "traces").iterdir()
    assert run_cli("replay", trace_path).returncode == 0
