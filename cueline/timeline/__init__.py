"""Renders the trace of a session as one HTML page."""

from cueline.timeline.writer import write_timeline

__all__ = ["write_timeline"]
