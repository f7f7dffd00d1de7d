"""Sample conversion and ONNX Runtime sessions for the local speech models."""

from pathlib import Path

from cueline.extras import require_extra
from cueline.providers._local.environment import configure_environment
from cueline.providers.loading import ModelError

configure_environment()
with require_extra("vad"):
    import numpy as np
    import onnxruntime
    from numpy.typing import NDArray
    from onnxruntime import InferenceSession as InferenceSession
    from onnxruntime import RunOptions as RunOptions

Samples = NDArray[np.float32]

LOG_SEVERITY_FATAL = 4

_FULL_SCALE = np.float32(32768)
_MAX_SAMPLE_VALUE = 32767


def to_samples(pcm: bytes | bytearray) -> Samples:
    """Convert 16-bit little-endian PCM to floats between -1 and 1."""
    return np.frombuffer(pcm, "<i2").astype(np.float32) / _FULL_SCALE


def to_pcm(samples: Samples) -> bytes:
    """Convert floats to 16-bit little-endian PCM. Values outside the range from -1 to 1 are clipped."""
    return (np.clip(samples, -1, 1) * _MAX_SAMPLE_VALUE).astype("<i2").tobytes()


def open_onnx_session(
    model_path: Path, *, thread_count: int = 1, serialized_model: bytes | None = None
) -> InferenceSession:
    """Return a CPU session whose idle threads do not spin, so that other models can use the cores.

    `serialized_model` is a modified version of the file at `model_path`, and is loaded instead of it.

    Raises:
        ModelError: ONNX Runtime cannot load the model.
    """
    onnxruntime.disable_telemetry_events()  # The application may have imported it before the opt-out was set.
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    options.log_severity_level = LOG_SEVERITY_FATAL
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    try:
        return InferenceSession(
            serialized_model or str(model_path), options, providers=["CPUExecutionProvider"]
        )
    except Exception as error:
        raise ModelError(f"Cannot read {model_path} as an ONNX model", error) from error
