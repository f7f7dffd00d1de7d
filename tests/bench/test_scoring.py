"""The conversion of playout into samples, and of samples into metrics."""

import math

import pytest

from bench.peers import scoring
from bench.peers.configurations import CONFIGURATIONS
from bench.peers.harness.providers import LABELS
from bench.peers.harness.script import Script, TimedUtterance
from bench.peers.harness.session import HarnessSession
from bench.peers.harness.transport import PlayoutInterval
from bench.peers.metrics import HEADLINE_METRICS, compute_metrics, evaluate_target
from bench.peers.results import Results
from cueline.simulator import run_virtual
from tests.bench.utterances import QUESTION, TIMED_QUESTION


def build_session(playout, *later_utterances):
    """Return a session whose speaker played each `(text, start_seconds, end_seconds)` of `playout`."""

    async def create_session():
        return HarnessSession(Script((TIMED_QUESTION, *later_utterances), duration_seconds=10))

    session = run_virtual(create_session())
    session.speaker.intervals = [
        PlayoutInterval(LABELS.get_label(text), start_seconds, end_seconds)
        for text, start_seconds, end_seconds in playout
    ]
    return session


def test_answer_latency_ignores_opener_and_wrong_reply():
    playout = [
        ("Right.", 2.5, 2.8),
        ("Unusual,", 2.8, 3),
        ("Yes,", 3.2, 3.4),
        ("until five. Come by.", 3.5, 5),
    ]
    samples = scoring.score_conversations([build_session(playout)])
    assert samples["first_sound_ms"] == [pytest.approx(300)]
    assert samples["answer_ms"] == [pytest.approx(1000)]
    assert samples["gap_ms"] == [pytest.approx(100)]
    assert samples["misheard_reply"] == [True]


def test_missing_answer_has_infinite_latency():
    session = build_session([("Right.", 2.5, 2.8)])
    assert scoring.measure_answer_latency_ms(session, TIMED_QUESTION) == math.inf


def test_gap_of_truncated_answer_lasts_until_session_end():
    session = build_session([("Yes,", 3, 4)])
    assert scoring.measure_answer_gap_ms(session, TIMED_QUESTION) == pytest.approx(6000)


@pytest.mark.parametrize(
    ("intervals", "expected_ms"),
    [([(3, 5.1)], 100), ([(3, 5.1), (5.15, 5.5), (7, 8)], 500), ([(3, 11)], math.inf), ([(3, 4)], math.inf)],
)
def test_barge_in_latency_ends_at_first_sustained_silence(intervals, expected_ms):
    session = build_session([("Yes,", *interval) for interval in intervals], TimedUtterance(250, QUESTION))
    assert scoring.score_barge_ins([session])["silence_ms"] == [pytest.approx(expected_ms)]


@pytest.mark.parametrize(("start_seconds", "is_false_endpoint"), [(2.6, True), (3.5, True), (4.3, False)])
def test_playout_before_end_of_turn_is_false_endpoint(start_seconds, is_false_endpoint):
    second_part = TIMED_QUESTION.schedule_next(QUESTION, pause_seconds=0.7)
    session = build_session([("Yes,", start_seconds, start_seconds + 0.1)], second_part)
    assert scoring.score_false_endpoints([session]) == {"finished": [is_false_endpoint], "unfinished": []}


@pytest.mark.parametrize(("requests_per_turn", "is_met"), [(1.5, True), (1.6, False)])
def test_reply_target_also_requires_request_limit(requests_per_turn, is_met):
    cueline_values = {"reply_ms": 500, "llm_requests_per_turn": requests_per_turn}
    table = {
        name: dict.fromkeys(CONFIGURATIONS, 1000) | {"cueline": value}
        for name, value in cueline_values.items()
    }
    assert evaluate_target("reply_ms", table).is_met == is_met


def test_targets_use_correct_peers_and_results_round_trip_through_json(tmp_path):
    def build_trial_samples(sample_key, *values):
        return {name: {sample_key: [value]} for name, value in zip(CONFIGURATIONS, values, strict=True)}

    samples = {
        "barge_in": build_trial_samples("silence_ms", 100, 500, 80, 190, math.inf),
        "hop": build_trial_samples("us", 1, 9, 4, 30, 6),
    }
    table = compute_metrics(samples)
    assert table.keys() == {"barge_in_ms", "hop_us"} < HEADLINE_METRICS.keys()
    assert table["barge_in_ms"]["pipecat_tuned"] is None
    target_results = [evaluate_target(name, table) for name in table]
    assert [(result.measured_text, result.is_met) for result in target_results] == [
        ("0.53 ×", False),
        ("0.25 ×", True),
    ]
    options = {"phrases": "all", "seed": 0}
    results = Results(metrics=table, notes=[], versions={}, hardware="any", options=options, samples=samples)
    results_path = tmp_path / "saved.json"
    results.write_json(results_path)
    assert results_path.read_text().startswith('{"figures":')
    assert Results.read_json(results_path).format_markdown() == results.format_markdown()
