"""A record of a call's messages, from which it can be replayed and drawn."""

from cueline.trace.format import TraceError, read_trace
from cueline.trace.recorder import Trace

__all__ = ["Trace", "TraceError", "read_trace"]
