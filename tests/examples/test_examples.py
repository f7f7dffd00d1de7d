"""Runs each example's scenarios, and checks the state of its backend afterwards."""

import pytest

from cueline.examples import pizzeria, support
from cueline.examples.clinic import Clinic
from cueline.simulator import simulate
from tests.support.paths import REPOSITORY_ROOT
from tests.support.scenarios import build_utterance, run_scenario

SCENARIO_DIRECTORY = REPOSITORY_ROOT / "examples" / "scenarios"

EXPECTED_APPOINTMENTS = {
    "asked-twice": [("Alex Morgan", "Tuesday", "3 pm")],
    "no-such-time": [("Alex Morgan", "Friday", "11 am")],
    "second-thoughts": [("Alex Morgan", "Wednesday", "9 am")],
}
EXPECTED_SALES = {
    "declined-card": [({"salad": 1}, 7)],
    "hang-up-while-paying": [({"pepperoni": 1}, 14)],
    "nothing-to-pay": [],
    "order-and-pay": [({"margherita": 1, "pepperoni": 1, "lemonade": 2}, 32)],
    "yes-and-more": [({"margherita": 1, "salad": 1}, 19)],
}
EXPECTED_EMAILS = {"invoice": [("sam@example.com", 11)], "no-address": [], "nobody-free": [], "router": []}


def parametrize_scenarios(example_name="*"):
    paths = sorted(SCENARIO_DIRECTORY.glob(f"{example_name}/*.toml"))
    return pytest.mark.parametrize("scenario_path", paths, ids=lambda path: path.stem)


@parametrize_scenarios()
def test_scenario_passes_with_its_agent_file(scenario_path):
    assert simulate(scenario_path).problems == []


@parametrize_scenarios("clinic")
def test_clinic_stores_expected_appointments(scenario_path, tmp_path):
    clinic = Clinic(tmp_path / "clinic.db")
    simulate(scenario_path, clinic.receptionist()).check()
    assert clinic.get_appointments() == EXPECTED_APPOINTMENTS[scenario_path.stem]


@parametrize_scenarios("pizzeria")
def test_pizzeria_records_expected_sales(scenario_path):
    payment_service = pizzeria.FakePaymentService()
    simulate(scenario_path, pizzeria.Order(payment_service).create_agent()).check()
    assert list(payment_service.sales_by_key.values()) == EXPECTED_SALES[scenario_path.stem]


def test_retry_with_another_card_gets_a_new_idempotency_key():
    """With the same key, a payment service would return the first card's rejection again."""
    *_, declined_run, paid_run = simulate(SCENARIO_DIRECTORY / "pizzeria" / "declined-card.toml").runs
    assert declined_run.idempotency_key != paid_run.idempotency_key


def test_cart_is_not_shared_between_sessions():
    add_tool_call = {"tool": "add", "args": {"dish": "salad"}}
    model_rules = [{"call": [add_tool_call], "then": "Anything else?"}]
    run_scenario(
        build_utterance(3000, "A salad."),
        agent=pizzeria.agent,
        model=model_rules,
        expect={"runs": {"add": 1}},
    )
    next_result = simulate(SCENARIO_DIRECTORY / "pizzeria" / "nothing-to-pay.toml", pizzeria.agent)
    assert next_result.problems == []


@parametrize_scenarios("support")
def test_support_agent_sends_expected_emails(scenario_path):
    support.outbox.clear()
    simulate(scenario_path, support.agent).check()
    assert list(support.outbox.values()) == EXPECTED_EMAILS[scenario_path.stem]
