"""End-of-turn prediction from the caller's audio, with the Smart Turn v3 model."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor

from cueline.extras import require_extra
from cueline.messages.audio import get_byte_offset
from cueline.providers._local import store
from cueline.providers._local.inference import open_onnx_session, to_samples
from cueline.providers.loading import ModelError, load_once

with require_extra("local"):
    import numpy as np
    from faster_whisper.feature_extractor import FeatureExtractor

DEFAULT_MODEL = "pipecat-ai/smart-turn-v3/smart-turn-v3.2-cpu.onnx"

_WINDOW_BYTES = get_byte_offset(8_000)
_INPUT_NAME = "input_features"
_VARIANCE_EPSILON = 1e-7

_executor = ThreadPoolExecutor(1, "cueline-turn")


class SmartTurn:
    """A `TurnModel` that runs Smart Turn v3 on this machine.

    Args:
        model: An .onnx file, a directory that contains one, or a hub name like `owner/repo/file.onnx`.
    """

    def __init__(self, model: str | os.PathLike[str] = DEFAULT_MODEL) -> None:
        self.model = os.fspath(model)

    async def load(self) -> None:
        """Load the model, once per process. Raise `ModelError` if it cannot be found, downloaded or read."""
        await load_once(_Classifier, self.model)

    async def finished(self, text: str, audio: bytes) -> float:
        """Return the probability that the turn has ended, from the last 8 s of `audio`. `text` is ignored."""
        classifier = await load_once(_Classifier, self.model)
        return await asyncio.wrap_future(_executor.submit(classifier.predict_end_of_turn, audio))


class _Classifier:
    def __init__(self, model: str) -> None:
        model_path = store.find_local_file(model, "*.onnx") or store.download_hub_file(model)
        self._session = open_onnx_session(model_path)
        if [tensor.name for tensor in self._session.get_inputs()] != [_INPUT_NAME]:
            raise ModelError(f"{model} is not a Smart Turn v3 model")
        self._extract_log_mel = FeatureExtractor()

    def predict_end_of_turn(self, pcm: bytes) -> float:
        # As in training, the audio is right-aligned in the window and has zero mean and unit variance.
        samples = to_samples(pcm[-_WINDOW_BYTES:].rjust(_WINDOW_BYTES, b"\0"))
        samples = (samples - samples.mean()) / np.sqrt(samples.var() + _VARIANCE_EPSILON)
        features = self._extract_log_mel(samples, padding=0).astype(np.float32)
        return float(self._session.run(None, {_INPUT_NAME: features[np.newaxis]})[0].item())
