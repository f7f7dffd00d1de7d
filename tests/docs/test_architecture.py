"""Checks the walk-through in docs/architecture.md against the source, and against a trace of its scenario."""

import re

from cueline.simulator import simulate
from cueline.trace import read_trace
from tests.docs.pages import read_prose, read_samples
from tests.support.paths import REPOSITORY_ROOT

PAGE = REPOSITORY_ROOT / "docs" / "architecture.md"


def test_walk_through_lists_messages_in_trace_order(tmp_path):
    (sample,) = [sample for sample in read_samples(PAGE) if sample.language == "toml"]
    scenario_path = tmp_path / sample.file_name
    scenario_path.write_text(sample.code)
    trace_path = tmp_path / "trace.jsonl"
    simulate(scenario_path, trace=trace_path).check()

    documented_types = re.findall(r"\*\*`(\w+)`\*\*", read_prose(PAGE))
    assert documented_types
    remaining_types = (line.message["type"] for line in read_trace(trace_path).lines)
    for index, message_type in enumerate(documented_types):
        assert message_type in remaining_types, f"no {message_type} follows {documented_types[:index]}"


def test_cited_functions_exist():
    citations = re.findall(r"\(`(\w+)`\s+in\s+`([\w/]+\.py)`\)", read_prose(PAGE))
    assert citations
    missing_functions = [
        f"{path}: {function_name}"
        for function_name, path in citations
        if f"def {function_name}(" not in (REPOSITORY_ROOT / path).read_text()
    ]
    assert missing_functions == []
