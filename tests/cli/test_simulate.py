"""The `cueline simulate` command."""

import json

import pytest

from cueline.simulator import simulate
from tests.support.commands import assert_one_line_error, run_cli
from tests.support.paths import REPOSITORY_ROOT, SCENARIO_DIRECTORY

AGENT_SOURCE = '''
from cueline import Agent, tool

@tool
def order(item: str, count: int = 1) -> str:
    """Order something."""
    print("ordering")
    return f"{count} {item}"

async def build_agent() -> Agent:
    return Agent(tools=[order])
'''
ORDER_SCENARIO = """
agent = "shop.py"
[[caller]]
at = 500
says = "Two crêpes."
[[model]]
if_output = "2 crêpe"
say = "Coming up."
[[model]]
call = [{ tool = "order", args = { item = "crêpe", count = "2" } }]
[expect]
ran_with = [{ tool = "order", args = { count = 2 } }]
heard_once = ["coming up"]
"""


def test_files_with_bom_and_crlf_run_and_produce_the_json_report(tmp_path):
    (tmp_path / "shop.py").write_text(AGENT_SOURCE, encoding="utf-8-sig", newline="\r\n")
    (tmp_path / "order.toml").write_text(ORDER_SCENARIO, encoding="utf-8-sig", newline="\r\n")
    process = run_cli("simulate", tmp_path / "order.toml", "--json")
    assert process.returncode == 0, process.stderr
    report = json.loads(process.stdout)
    assert list(report) == ["heard", "runs", "requests", "turns", "history", "violations"]
    assert list(report["heard"][0]) == ["word", "start", "end", "cut"]
    assert report["runs"][0]["args"] == {"item": "crêpe", "count": 2}
    assert report["history"][1]["tool_calls"][0]["id"] == report["history"][2]["tool_call_id"]


def test_each_failed_expectation_is_reported(tmp_path):
    failing_expectations = {
        "runs": "{ book = 1 }",
        "ran_with": '[{ tool = "book" }]',
        "heard_once": '["ten"]',
        "never_heard": '["nine"]',
        "heard_in_order": '["nine", "open"]',
        "heard_by": "{ sure = 2000 }",
        "silent": "[[0, 3000]]",
        "sound": "[[0, 2000]]",
        "history_has": '["ten"]',
        "history_lacks": '["nine"]',
        "turns": "2",
        "max_requests": "0",
    }
    passing_path = SCENARIO_DIRECTORY / "plain-turn.toml"
    script_toml = passing_path.read_text().partition("[expect]")[0]
    expectation_toml = "\n".join(f"{key} = {value}" for key, value in failing_expectations.items())
    (tmp_path / "failing.toml").write_text(f"{script_toml}[expect]\n{expectation_toml}")
    process = run_cli("simulate", passing_path, tmp_path / "failing.toml")
    assert process.returncode == 1
    assert [key for key in failing_expectations if f" {key}: " not in process.stdout] == []
    assert process.stdout.endswith("1 of 2 passed\n")


@pytest.mark.parametrize(
    ("toml", "expected_text"),
    [
        ("", "nothing happens"),
        ("[[caller]\n", "line 1"),
        ('[[caller]]\nat = 1\nsay = "Hi"', "unknown field `say`"),
        ('[[caller]]\nat = -1\nsays = "Hi"', "caller[0].at"),
        ("[settings]\nwait = 1", "no setting `wait`"),
        ('agent = "missing.py"', "missing.py: No such file"),
    ],
)
def test_invalid_scenario_is_a_one_line_error(tmp_path, toml, expected_text):
    (tmp_path / "invalid.toml").write_text(toml)
    assert_one_line_error(run_cli("simulate", tmp_path / "invalid.toml"), expected_text)


def test_injected_crash_is_logged_only_with_verbose(tmp_path):
    scenario_path = tmp_path / "crash.toml"
    scenario_path.write_text(
        '[[caller]]\nat = 500\nsays = "Hello."\n[[crash]]\nactor = "Speculator"\nfrom = 600\n'
    )
    process = run_cli("simulate", scenario_path)
    assert process.returncode == 0, process.stdout
    assert process.stderr == ""
    assert "Speculator crashed" in run_cli("simulate", scenario_path, "--verbose").stderr


def test_clinic_example_scenario_stores_one_appointment(tmp_path):
    from cueline.examples.clinic import Clinic

    clinic = Clinic(tmp_path / "clinic.db")
    scenario_path = REPOSITORY_ROOT / "examples" / "scenarios" / "clinic" / "asked-twice.toml"
    simulate(scenario_path, clinic.receptionist()).check()
    assert clinic.get_appointments() == [("Alex Morgan", "Tuesday", "3 pm")]
