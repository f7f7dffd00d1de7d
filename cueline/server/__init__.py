"""Serves calls from browsers and from Twilio, as an ASGI application."""

from cueline.server.app import Call, CallServer
from cueline.server.http_protocol import TimeoutHTTPProtocol
from cueline.server.serving import serve

__all__ = ["Call", "CallServer", "TimeoutHTTPProtocol", "serve"]
