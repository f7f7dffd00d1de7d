import asyncio

import pytest
from livekit.agents import inference

from cueline.providers._livekit.invocation import PluginError
from cueline.providers._livekit.plugins import wrap_livekit_plugin
from cueline.providers._livekit.vad import get_thresholds
from cueline.simulator.fakes import SILENT_FRAME, SPEECH_FRAME, wait_until
from tests.providers.livekit.fake_vad import FakeVADPlugin

UTTERANCE_FRAMES = [SILENT_FRAME] * 8 + [SPEECH_FRAME] * 16 + [SILENT_FRAME] * 16


async def classify_frames(plugin, frames, interval_s=0):
    """Return one character per frame: "#" for speech and "." for silence."""
    stream = wrap_livekit_plugin("vad", plugin).open()
    labels = ""
    for frame in frames:
        labels += "#" if await stream.is_speech(frame) else "."
        await asyncio.sleep(interval_s)
    return labels


def test_classification_follows_window_probabilities_without_plugin_delay(monkeypatch):
    monkeypatch.setattr("cueline.providers._livekit.vad._INFERENCE_TIMEOUT_S", 10)  # for a loaded machine
    assert asyncio.run(classify_frames(FakeVADPlugin(), UTTERANCE_FRAMES)) == "." * 9 + "#" * 16 + "." * 15


def test_plugin_that_buffers_audio_lags_by_at_most_one_window():
    labels = asyncio.run(classify_frames(FakeVADPlugin(buffered_byte_count=64), UTTERANCE_FRAMES))
    assert labels[:8] + labels[11:24] + labels[28:] == "." * 8 + "#" * 13 + "." * 12


def test_start_and_end_events_are_used_when_plugin_reports_no_windows():
    frames = [SPEECH_FRAME] * 30 + [SILENT_FRAME] * 30
    labels = asyncio.run(classify_frames(FakeVADPlugin(reports_windows=False), frames, interval_s=0.003))
    assert labels[0] + labels[29] + labels[-1] == ".#."


def test_stream_closes_when_its_input_task_ends():
    async def run_test():
        plugin = FakeVADPlugin()
        await asyncio.create_task(classify_frames(plugin, [SPEECH_FRAME] * 4))
        await wait_until(lambda: plugin.streams[0]._metrics_task.done())
        assert plugin.streams[0]._task.cancelled()

    asyncio.run(run_test())


def test_plugin_error_is_raised():
    with pytest.raises(PluginError, match="the model file is missing"):
        asyncio.run(classify_frames(FakeVADPlugin(should_fail=True), [SPEECH_FRAME] * 4))


def test_inference_vad_is_rejected_because_of_its_licence():
    with pytest.raises(TypeError, match="licence"):
        wrap_livekit_plugin("vad", object.__new__(inference.VAD))


def test_thresholds_are_read_from_private_options_of_silero_plugin():
    silero = pytest.importorskip("livekit.plugins.silero")
    plugin = silero.VAD.load(activation_threshold=0.8, deactivation_threshold=0.2)
    assert get_thresholds(plugin) == (0.8, 0.2)


def test_default_thresholds_are_logged(log):
    assert get_thresholds(FakeVADPlugin()) == (0.5, 0.35)
    assert "FakeVADPlugin has no _opts.activation_threshold" in "".join(log)
