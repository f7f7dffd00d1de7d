"""Checks each guarantee against the record of a session. The checker shares no logic with the actors."""

from collections import Counter
from dataclasses import dataclass

from cueline.simulator.checker.analysis.call_analysis import CallAnalysis
from cueline.simulator.checker.invariants.clean_close import check_clean_close
from cueline.simulator.checker.invariants.clean_cut import check_clean_cut
from cueline.simulator.checker.invariants.confirmation import check_confirmation
from cueline.simulator.checker.invariants.ending import check_ending
from cueline.simulator.checker.invariants.fresh_replies import check_fresh_replies
from cueline.simulator.checker.invariants.handoffs import check_handoffs
from cueline.simulator.checker.invariants.idle_callers import check_idle_callers
from cueline.simulator.checker.invariants.invisible_drafts import check_invisible_drafts
from cueline.simulator.checker.invariants.model_output import check_model_output
from cueline.simulator.checker.invariants.no_dead_air import check_no_dead_air
from cueline.simulator.checker.invariants.no_lost_input import check_no_lost_input
from cueline.simulator.checker.invariants.no_lost_outcome import check_no_lost_outcome
from cueline.simulator.checker.invariants.one_voice import check_one_voice
from cueline.simulator.checker.invariants.private_keys import check_private_keys
from cueline.simulator.checker.invariants.sensitive_tools import check_sensitive_tools
from cueline.simulator.checker.invariants.settled_input import check_settled_input
from cueline.simulator.checker.invariants.shaping import check_shaping
from cueline.simulator.checker.invariants.told_once import check_told_once
from cueline.simulator.checker.invariants.true_history import check_true_history
from cueline.simulator.checker.invariants.writes_once import check_writes_once
from cueline.simulator.checker.record import SessionRecord

_CHECKS_BY_GUARANTEE = {
    "invisible drafts": check_invisible_drafts,
    "fresh replies": check_fresh_replies,
    "writes once": check_writes_once,
    "no lost outcome": check_no_lost_outcome,
    "told once": check_told_once,
    "one voice": check_one_voice,
    "clean cut": check_clean_cut,
    "true history": check_true_history,
    "no dead air": check_no_dead_air,
    "clean close": check_clean_close,
    "settled input": check_settled_input,
    "no lost input": check_no_lost_input,
    "sensitive tools": check_sensitive_tools,
    "handoffs": check_handoffs,
    "confirmation": check_confirmation,
    "ending": check_ending,
    "idle callers": check_idle_callers,
    "private keys": check_private_keys,
    "shaping": check_shaping,
    "model output": check_model_output,
}


@dataclass(frozen=True)
class CheckResult:
    """The checker's output for one session."""

    violations: list[str]
    """Each has the form "GUARANTEE: description"."""
    tolerances: Counter[str]
    """How often each tolerance was applied, by its name."""


def check_record(record: SessionRecord) -> CheckResult:
    """Check every guarantee against `record`. Identical violations are reported once."""
    analysis = CallAnalysis(record)
    messages = (
        f"{guarantee}: {description}"
        for guarantee, check in _CHECKS_BY_GUARANTEE.items()
        for description in check(analysis)
    )
    return CheckResult(violations=list(dict.fromkeys(messages)), tolerances=analysis.usage.counts)


def find_violations(record: SessionRecord) -> list[str]:
    """Return the violations in `record`, without the tolerance counts."""
    return check_record(record).violations


def get_guarantee_name(violation: str) -> str:
    """Return the name of the guarantee that `violation` starts with."""
    return violation.partition(":")[0]
