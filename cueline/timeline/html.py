"""Combines a chart, the style sheet and the scripts into one page that loads no other resource."""

import base64
import hashlib
from importlib.resources import files
from string import Template

from cueline.redaction import redact_tokens
from cueline.runtime.serialization import encode_json
from cueline.timeline.render import build_chart
from cueline.trace.format import Recording

# The scripts are concatenated in this order, and share one scope.
_SCRIPT_NAMES = (
    "data",
    "dom",
    "viewport",
    "painter",
    "lanes",
    "overview",
    "details",
    "list",
    "input",
    "main",
)


def render_html(recording: Recording) -> str:
    """Return the timeline page of `recording`."""
    chart = build_chart(recording)
    session = {
        "call_id": recording.header.call_id,
        "start_time": recording.header.began_at,
        "duration_ms": chart.time_ms,
        "is_truncated": recording.is_truncated,
        "items": chart.items,
    }
    style = _read_asset("style.css")
    script = "\n".join(_read_asset(f"{name}.js") for name in _SCRIPT_NAMES)
    style_hash = _format_csp_hash(style)
    script_hash = _format_csp_hash(script)
    return Template(_read_asset("index.html")).substitute(
        policy=f"default-src 'none'; style-src {style_hash}; script-src {script_hash}",
        style=style,
        script=script,
        # With "<" escaped, no transcript can close the script element that contains it.
        session=redact_tokens(encode_json(session).decode()).replace("<", "\\u003c"),
    )


def _read_asset(file_name: str) -> str:
    return (files("cueline.timeline") / "page" / file_name).read_text(encoding="utf-8")


def _format_csp_hash(source: str) -> str:
    digest = hashlib.sha256(source.encode()).digest()
    return f"'sha256-{base64.b64encode(digest).decode()}'"
