"""Generates scripted tools: their options, their duration and their results."""

import msgspec

from cueline.simulator.fuzzer.rng import SeededRandom
from cueline.simulator.scenario import ScriptedTool, ToolScript

_VERBATIM_TEXTS = {"verbatim": "Exact{n} words{n}. Truly{n}.", "silence": ""}


def generate_tools(rng: SeededRandom) -> dict[str, ScriptedTool]:
    """Return the write `book`, and any of the write `pay`, the read `look` and the repeatable `show`."""
    names = ["book", *(name for name in ("pay", "look", "show") if rng.draw_bool(0.5))]
    return {name: generate_tool(rng, name) for name in names}


def generate_tool(rng: SeededRandom, name: str) -> ScriptedTool:
    """Return a tool with random options and behaviour. `name` determines its kind."""
    return ScriptedTool(
        **msgspec.structs.asdict(generate_tool_script(rng)),
        read_only=name == "look",
        repeatable=name == "show",
        filler=rng.draw_optional(0.25, f"Doing {name}ing."),
        timeout=rng.draw_one_of(30_000, 14_000, rng.draw_ms(500, 3000)),
        after_speech=rng.draw_bool(0.15),
        cancellable=rng.draw_bool(0.15),
        sensitive=rng.draw_bool(0.15),
    )


def generate_tool_script(rng: SeededRandom) -> ToolScript:
    """Return the duration, the result and the session method calls of a scripted tool function."""
    result_kind = rng.draw_one_of(*["returns"] * 6, "fails", "raises", "verbatim", "verbatim", "silence")
    return ToolScript(
        takes=rng.draw_one_of(
            0,
            rng.draw_ms(1, 400),
            rng.draw_ms(400, 2000),
            rng.draw_ms(1000, 5000),
            rng.draw_ms(1000, 5000),
            rng.draw_one_of(12_000, "forever"),
        ),
        returns="Result {n}." if result_kind in ("returns", "verbatim") else None,
        fails="Refusal {n}." if result_kind == "fails" else None,
        raises="Accident {n}." if result_kind == "raises" else None,
        verbatim=_VERBATIM_TEXTS.get(result_kind),
        says=rng.draw_optional(0.2, "Tool{n} talks{n}."),
        replies=rng.draw_optional(0.12, "Be brief."),
        progress=rng.draw_optional(0.12, "Half done."),
        ignores_cancel=rng.draw_bool(0.2),
    )
