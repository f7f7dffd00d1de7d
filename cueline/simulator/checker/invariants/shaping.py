"""Shaping: an agent with a `shape` hook speaks only the hook's output, except for built-in phrases."""

from collections.abc import Iterator

from cueline.simulator.checker.analysis.call_analysis import CallAnalysis


def check_shaping(analysis: CallAnalysis) -> Iterator[str]:
    """Yield each violation of the `shaping` guarantee."""
    hook_outputs = {(transform.agent, transform.output_text) for transform in analysis.record.text_transforms}
    for clause in analysis.speech.clauses:
        synthesis = clause.synthesis
        if not analysis.record.has_shape_hook[synthesis.agent] or clause.is_builtin_phrase:
            continue
        if (synthesis.agent, synthesis.text) in hook_outputs:
            continue
        # A retry synthesizes only the remainder of the text.
        is_suffix = any(
            agent == synthesis.agent and text.endswith(synthesis.text) for agent, text in hook_outputs
        )
        if not is_suffix:
            yield f"{synthesis.text!r} was played at {clause.start_ms} ms, without the shape hook"
