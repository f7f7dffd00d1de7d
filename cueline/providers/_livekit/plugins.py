"""Wraps LiveKit plugins as providers. LiveKit is imported only when a plugin is passed."""

from typing import Any

from cueline.providers._livekit.detection import is_livekit_object


def wrap_livekit_plugin(role: str, provider: Any) -> Any:
    """Wrap a LiveKit plugin for `role`. Any other `provider`, including a wrapped one, is returned as is.

    Raises:
        TypeError: The plugin's type does not match `role`, which is "stt", "llm", "tts" or "vad".
    """
    if not is_livekit_object(provider):
        return provider
    from livekit.agents import llm, stt, tts, vad

    from cueline.providers._livekit.invocation import mask_plugin_keys_in_logs
    from cueline.providers._livekit.llm import LiveKitLLM
    from cueline.providers._livekit.stt import LiveKitSTT
    from cueline.providers._livekit.tts import LiveKitTTS
    from cueline.providers._livekit.vad import LiveKitVAD

    mask_plugin_keys_in_logs(provider)
    match role, provider:
        case "stt", stt.STT():
            return LiveKitSTT(provider)
        case "llm", llm.LLM():
            return LiveKitLLM(provider)
        case "tts", tts.TTS():
            return LiveKitTTS.get_shared(provider)
        case "vad", vad.VAD():
            return LiveKitVAD(provider)
    class_name = f"{type(provider).__module__}.{type(provider).__name__}"
    raise TypeError(f"{role} takes a LiveKit {role.upper()}, got {class_name}")
