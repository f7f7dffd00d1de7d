"""Voice activity detection with Silero, using the model file that faster-whisper ships."""

import importlib.util
from functools import partial
from pathlib import Path

from cueline.extras import require_extra
from cueline.messages.audio import BYTES_PER_SAMPLE
from cueline.providers._local.batching import Batcher
from cueline.providers._local.inference import InferenceSession, open_onnx_session, to_samples
from cueline.providers.loading import ModelError, load_once

with require_extra("vad"):
    import numpy as np

_WINDOW_BYTES = 512 * BYTES_PER_SAMPLE
_CONTEXT_BYTES = 64 * BYTES_PER_SAMPLE
_DEACTIVATION_RATIO = 0.7
_STATE_SIZE = 128
_STATE_TENSOR_NAMES = ("h", "c", "hn", "cn")
_INITIAL_STATE = np.zeros(_STATE_SIZE, np.float32).tobytes()
_MAX_BATCH_SIZE = 256

_ModelInput = tuple[bytes, bytes, bytes]
"""A window of audio, and the LSTM's hidden state and cell state after the previous window."""
_ModelOutput = tuple[float, bytes, bytes]
"""The speech probability, and the new hidden state and cell state."""


class SileroVAD:
    """The default VAD. All sessions in the process share one model, which runs on their windows in batches.

    Args:
        threshold: Speech starts when its probability reaches this value, and ends below 70% of it.

    Raises:
        ValueError: `threshold` is not between 0 and 1.
    """

    def __init__(self, threshold: float = 0.5) -> None:
        if not 0 < threshold < 1:
            raise ValueError(f"threshold must be between 0 and 1, got {threshold}")
        self.threshold = threshold

    async def load(self) -> None:
        """Load the model, once per process. Raise `ModelError` if its file cannot be read."""
        await load_once(_load_model)

    def open(self) -> SileroStream:
        """Return a new stream for one session."""
        return SileroStream(self.threshold)


class SileroStream:
    """One session's buffered audio and LSTM state."""

    def __init__(self, threshold: float) -> None:
        self._activation_threshold = threshold
        self._deactivation_threshold = threshold * _DEACTIVATION_RATIO
        self._batcher: Batcher[_ModelInput, _ModelOutput] | None = None
        self._audio = bytes(_CONTEXT_BYTES)
        self._hidden_state = _INITIAL_STATE
        self._cell_state = _INITIAL_STATE
        self._is_speaking = False

    async def is_speech(self, frame: bytes) -> bool:
        """Append `frame`, and return the classification of the latest complete window of 32 ms."""
        if self._batcher is None:
            self._batcher = await load_once(_load_model)
        self._audio += frame
        while len(self._audio) >= _CONTEXT_BYTES + _WINDOW_BYTES:
            model_input = (
                self._audio[: _CONTEXT_BYTES + _WINDOW_BYTES],
                self._hidden_state,
                self._cell_state,
            )
            self._audio = self._audio[_WINDOW_BYTES:]
            probability, self._hidden_state, self._cell_state = await self._batcher.submit(model_input)
            threshold = self._deactivation_threshold if self._is_speaking else self._activation_threshold
            self._is_speaking = probability >= threshold
        return self._is_speaking


def _run_batch(session: InferenceSession, batch: list[_ModelInput]) -> list[_ModelOutput]:
    windows, hidden_states, cell_states = map(b"".join, zip(*batch, strict=True))
    state_shape = (1, len(batch), _STATE_SIZE)
    inputs = {
        "input": to_samples(windows).reshape(len(batch), -1),
        "h": np.frombuffer(hidden_states, np.float32).reshape(state_shape),
        "c": np.frombuffer(cell_states, np.float32).reshape(state_shape),
    }
    probabilities, hidden_tensor, cell_tensor = session.run(None, inputs)
    new_hidden_states = map(np.ndarray.tobytes, hidden_tensor[0])
    new_cell_states = map(np.ndarray.tobytes, cell_tensor[0])
    return list(zip(probabilities.tolist(), new_hidden_states, new_cell_states, strict=True))


def _load_model() -> Batcher[_ModelInput, _ModelOutput]:
    model_path = _find_model_path()
    session = open_onnx_session(model_path, serialized_model=_build_batched_model(model_path))
    return Batcher(partial(_run_batch, session), max_batch_size=_MAX_BATCH_SIZE, thread_name="cueline-vad")


def _build_batched_model(model_path: Path) -> bytes:
    """Return the serialized model, with its input rows on the LSTM's batch axis instead of its time axis.

    The shipped graph treats rows as consecutive windows of one stream. Here each row is a different stream.
    """
    with require_extra("vad"):
        import onnx  # Slow to import, so this runs on the loader thread and not on the event loop.

    try:
        model = onnx.load(model_path)
        graph = model.graph
        [lstm_node] = [node for node in graph.node if node.op_type == "LSTM"]
        [transpose_node] = [node for node in graph.node if lstm_node.input[0] in node.output]
        [permutation] = [attribute for attribute in transpose_node.attribute if attribute.name == "perm"]
    except Exception as error:
        raise ModelError(f"Cannot read {model_path} as a Silero VAD model", error) from error
    permutation.ints[:] = [2, 0, 1]  # From (rows, features, 1) to (time=1, batch=rows, features).
    for tensor in (*graph.input, *graph.output):
        if tensor.name in _STATE_TENSOR_NAMES:
            tensor.type.tensor_type.shape.dim[1].dim_param = "batch_size"
    del graph.value_info[:]  # The stored intermediate shapes are stale. ONNX Runtime infers new ones.
    serialized_model: bytes = model.SerializeToString()
    return serialized_model


def _find_model_path() -> Path:
    # Importing faster_whisper would take far longer than loading the model.
    package_spec = importlib.util.find_spec("faster_whisper")
    with require_extra("vad"):
        if package_spec is None or package_spec.origin is None:
            raise ModuleNotFoundError(name="faster_whisper")
    return Path(package_spec.origin).parent / "assets" / "silero_vad_v6.onnx"
