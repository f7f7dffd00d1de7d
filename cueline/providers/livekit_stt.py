"""`LiveKitSTT`, the one wrapper of a LiveKit plugin that an application may construct itself."""

from cueline.providers._livekit.stt import LiveKitSTT

__all__ = ["LiveKitSTT"]
