"""Inheritance of `Settings` between agents."""

import copy
import pickle

import msgspec
import pytest
from msgspec.structs import replace

from cueline import ENGLISH, SPANISH, Agent, Settings
from cueline.simulator import parse_scenario, simulate

FIELD_NAMES = Settings.__struct_fields__
NON_INTEGER_OVERRIDES = {
    "language": SPANISH,
    "openers": ("Well.",),
    "keypad_end_keys": "*",
    "keys_interrupt": False,
    "private_keys": True,
}
CUSTOM_SETTINGS = Settings(**{name: NON_INTEGER_OVERRIDES.get(name, 12_345) for name in FIELD_NAMES})
CONSTRUCTORS = {
    "keyword": lambda **fields: Settings(**fields),
    "replace": lambda **fields: replace(Settings(), **fields),
    "replace twice": lambda **fields: replace(replace(Settings(), **fields)),
    "deepcopy": lambda **fields: copy.deepcopy(Settings(**fields)),
    "pickle": lambda **fields: pickle.loads(pickle.dumps(Settings(**fields))),
    "json": lambda **fields: msgspec.json.decode(msgspec.json.encode(Settings(**fields)), type=Settings),
}
HANDOFF_SCENARIO = """
caller = [{ at = 500, says = "English please." }, { at = 6000, says = "When are you open?" }]
fault = [{ in = "llm", kind = "error", from = 5000 }]
model = [{ if_agent = "first", call = [{ tool = "transfer_to_second" }] }, { say = "Sure." }]
"""


@pytest.mark.parametrize("construct", CONSTRUCTORS.values(), ids=CONSTRUCTORS)
def test_explicit_default_overrides_base_and_omitted_fields_inherit(construct):
    for name in FIELD_NAMES:
        default = getattr(Settings(), name)
        assert getattr(CUSTOM_SETTINGS, name) != default
        assert construct(**{name: default}).inherit_from(CUSTOM_SETTINGS) == replace(
            CUSTOM_SETTINGS, **{name: default}
        )


def test_replace_returns_new_values_and_validates_them():
    original_settings = Settings(filler_ms=1)
    changed_settings = replace(original_settings, filler_ms=2, write_wait_ms=3)
    assert (original_settings.filler_ms, original_settings.write_wait_ms) == (1, 700)
    assert (changed_settings.filler_ms, changed_settings.write_wait_ms) == (2, 3)
    assert repr(changed_settings) == "Settings(write_wait_ms=3, filler_ms=2)"
    with pytest.raises(ValueError, match="attempts"):
        replace(original_settings, attempts=0)
    with pytest.raises(AttributeError):
        original_settings.filler_ms = 2


def test_merged_settings_encode_every_field():
    """A trace must replay with the values that were in effect, even after a default has changed."""
    assert tuple(msgspec.to_builtins(Settings().inherit_from(Settings()))) == FIELD_NAMES


@pytest.mark.parametrize(
    ("second_settings", "scenario_settings", "expected_language"),
    [
        (Settings(language=ENGLISH), "", ENGLISH),
        (Settings(), "", SPANISH),
        (Settings(filler_ms=2900), "", SPANISH),
        (Settings(filler_ms=2900), "[settings]\nmax_drafts = 6", SPANISH),
        (Settings(language=ENGLISH), "[settings]\nmax_drafts = 2", ENGLISH),
    ],
)
def test_handoff_target_inherits_only_omitted_fields(second_settings, scenario_settings, expected_language):
    second_agent = Agent(name="second", settings=second_settings)
    first_agent = Agent(name="first", settings=Settings(language=SPANISH), handoffs=[second_agent])
    result = simulate(parse_scenario(HANDOFF_SCENARIO + scenario_settings), first_agent)
    assert expected_language.trouble in result.transcript


@pytest.mark.parametrize(
    ("scenario_settings", "has_opener"), [("", True), ("[settings]\nopeners = []", False)]
)
def test_scenario_setting_equal_to_default_overrides_agent(scenario_settings, has_opener):
    scenario = """
    caller = [{ at = 500, says = "When are you open?" }]
    model = [{ say = "At nine." }]
    """
    agent = Agent(settings=Settings(openers=("Well now.",), filler_ms=2900))
    result = simulate(parse_scenario(scenario + scenario_settings), agent)
    assert ("Well now." in result.transcript) == has_opener
