"""The page in real Chromium, with synthesized speech in place of its microphone's signal."""

from contextlib import contextmanager

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from cueline.adapters.file import resample_to_caller_rate
from tests.support import echo_agent
from tests.support.booking_call import set_up_booking_call
from tests.support.call_server import (
    start_serve_command,
)
from tests.support.chromium import CHROMIUM_ARGUMENTS, CHROMIUM_PATH

pytestmark = pytest.mark.skipif(not CHROMIUM_PATH, reason="Chromium is not installed")

RECORD_OUTPUT_SCRIPT = """
const connect = AudioNode.prototype.connect;
window.playedChunks = [];
AudioNode.prototype.connect = function (target) {
  if (target !== this.context.destination) return connect.call(this, target);
  if (!window.recorderNode) {
    window.recorderNode = this.context.createScriptProcessor(8192, 1, 1);
    recorderNode.onaudioprocess = ({ inputBuffer }) =>
      playedChunks.push(Array.from(inputBuffer.getChannelData(0), (sample) => (sample * 32767) | 0));
    connect.call(recorderNode, target);
  }
  return connect.call(this, recorderNode);
};
"""
FAKE_MICROPHONE_SCRIPT = """
const getUserMedia = navigator.mediaDevices.getUserMedia.bind(navigator.mediaDevices);
let microphone;
navigator.mediaDevices.getUserMedia = async (constraints) => {
  await getUserMedia(constraints);
  microphone = new AudioContext().createMediaStreamDestination();
  const silence = new ConstantSourceNode(microphone.context, { offset: 0 });
  silence.connect(microphone);
  silence.start();
  return microphone.stream;
};
window.playClip = (samplesText) => new Promise((resolve) => {
  const samples = Float32Array.from(samplesText.split(","), (sample) => sample / 32768);
  if (!samples.some(Boolean)) return setTimeout(resolve, samples.length / 16);
  const buffer = new AudioBuffer({ length: samples.length, sampleRate: 16000 });
  buffer.copyToChannel(samples, 0);
  const source = new AudioBufferSourceNode(microphone.context, { buffer });
  source.onended = () => resolve();
  source.connect(microphone);
  source.start();
});
"""


@contextmanager
def open_call_page(url, *, has_microphone=False):
    """Open `url`, start a call and yield the page. Afterwards, assert that the page logged no error."""
    arguments = [*CHROMIUM_ARGUMENTS, "--use-fake-device-for-media-stream"]
    if has_microphone:
        arguments.append("--use-fake-ui-for-media-stream")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM_PATH, args=arguments).new_page()
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.add_init_script(RECORD_OUTPUT_SCRIPT)
        if has_microphone:
            page.add_init_script(FAKE_MICROPHONE_SCRIPT)
        page.goto(url)
        page.get_by_text("Start call").click()
        yield page
        assert errors == []


@pytest.mark.models
@pytest.mark.alone
@pytest.mark.timeout(600)
def test_booking_call_in_chromium(tmp_path):
    with (
        set_up_booking_call(tmp_path) as booking,
        start_serve_command(*booking.arguments, env=booking.environment) as server,
        open_call_page(f"http://{server.address}/#token={server.url_token}", has_microphone=True) as page,
    ):
        for clip in booking.generate_caller_clips():
            page.evaluate("playClip", ",".join(map(str, np.frombuffer(clip, np.int16))))
        expect(page.locator('.agent[data-state="finished"]', has_text="parking is free")).to_be_visible(
            timeout=40_000
        )
        expect(page.locator('.tool[data-state="done"]')).to_have_count(1)
        expect(page.locator(".agent", has_text="We are open")).to_contain_text("s after you · cut off")
        expect(page.locator(".caller").last).to_contain_text("park")
        page.wait_for_timeout(500)
        page.screenshot(path=tmp_path / "page.png")
        samples_text, sample_rate = page.evaluate(
            "[playedChunks.flat().join(), recorderNode.context.sampleRate]"
        )
    played_pcm = np.array(samples_text.split(","), np.int16).tobytes()
    booking.assert_completed(resample_to_caller_rate(played_pcm, sample_rate))


def test_typed_input_works_without_a_microphone_and_markup_is_escaped(monkeypatch):
    monkeypatch.setenv("CUELINE_TOKEN", "a token with + and =")
    markup = "<img src=x onerror=alert(1)>hi"
    with (
        start_serve_command(echo_agent.__file__, "--show-tools") as server,
        open_call_page(f"http://{server.address}/?From=Sam#token=a token with + and =") as page,
    ):
        expect(page.locator(".notice")).to_contain_text("No microphone")
        expect(page.locator('.agent[data-state="finished"]')).to_have_text("Hello Sam.")
        page.get_by_label("Message").fill(markup)
        page.keyboard.press("Enter")
        expect(page.locator(".caller")).to_have_text(markup)
        expect(page.locator(".tool .note")).to_have_text(markup)
        expect(page.locator(".agent")).to_have_count(2)
        assert page.locator("img").count() == 0
        page.get_by_text("Hang up").click()
        expect(page.get_by_text("The call ended.")).to_be_visible()

        page.goto(f"http://{server.address}/")
        page.get_by_text("Start call").click()
        expect(page.get_by_text("the token is missing or wrong")).to_be_visible()


@pytest.mark.parametrize(("arguments", "tool_row_count"), [([], 1), (["--hide-tools"], 0)])
def test_page_shows_progress_with_and_without_tool_rows(arguments, tool_row_count, tmp_path):
    with (
        start_serve_command(echo_agent.__file__, *arguments) as server,
        open_call_page(f"http://{server.address}/#token={server.url_token}") as page,
    ):
        expect(page.locator('.agent[data-state="finished"]')).to_have_text("Hello there.")
        page.get_by_label("Message").fill("slow")
        page.keyboard.press("Enter")
        page.wait_for_selector('body[data-state="working"]')
        expect(page.locator('.agent[data-state="finished"]').last).to_contain_text("slow")
        expect(page.locator(".tool")).to_have_count(tool_row_count)
        expect(page.get_by_role("status")).to_have_text("Go ahead")
        page.screenshot(path=tmp_path / "page.png")
