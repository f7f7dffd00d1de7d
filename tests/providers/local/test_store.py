"""The model cache, with a fake hub client."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from cueline.providers import load_progress
from cueline.providers._local import store
from cueline.providers.llama import LocalLLM
from cueline.providers.loading import ModelError
from cueline.providers.piper import Piper
from cueline.providers.smart_turn import SmartTurn
from cueline.providers.whisper import Whisper


@pytest.fixture(autouse=True)
def fake_hub(monkeypatch, tmp_path):
    """Use an empty cache, and a hub on which the content of each file is its name."""
    hub = SimpleNamespace(downloads=[], error=None)

    def download_file(repo_id, filename, local_dir):
        if hub.error:
            raise hub.error
        hub.downloads.append(filename)
        (local_dir / filename).parent.mkdir(parents=True, exist_ok=True)
        (local_dir / filename).write_text(filename)

    monkeypatch.setenv("CUELINE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(load_progress, "_is_output_forced", False)  # An earlier test may have run a command.
    monkeypatch.setattr(store.hub, "hf_hub_download", download_file)
    monkeypatch.setattr(store.hub, "list_repo_files", lambda repo_id: ["a.txt", "b.bin", "old/a.txt"])
    return hub


def convert_to_uppercase(input_directory, output_directory):
    (output_directory / "output").write_text((input_directory / "a.txt").read_text().upper())


def read_converted_model(model="owner/model", converter=convert_to_uppercase):
    return (store.convert_model(model, ["*.txt"], converter, format_version="1") / "output").read_text()


def test_cached_model_needs_no_network(fake_hub):
    assert read_converted_model() == "A.TXT"
    cached_path = store.download_hub_file("owner/model/deep/voice.onnx")
    fake_hub.error = ConnectionError()
    assert read_converted_model() == "A.TXT"
    assert store.download_hub_file("owner/model/deep/voice.onnx") == cached_path
    assert fake_hub.downloads == ["a.txt", "deep/voice.onnx"]


def test_interrupted_conversion_leaves_no_entry():
    def convert_partially(input_directory, output_directory):
        (output_directory / "output").write_text("partial")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        read_converted_model(converter=convert_partially)
    assert read_converted_model() == "A.TXT"


def test_failed_download_names_its_cause_and_can_be_retried(fake_hub):
    fake_hub.error = ConnectionError("No route\nand a page of advice")
    with pytest.raises(ModelError, match=r"^Cannot download owner/model/a\.txt: No route$"):
        read_converted_model()
    fake_hub.error = None
    assert read_converted_model() == "A.TXT"


def test_concurrent_requests_for_one_entry_download_once(fake_hub):
    def convert_slowly(input_directory, output_directory):
        time.sleep(0.1)
        convert_to_uppercase(input_directory, output_directory)

    with ThreadPoolExecutor(3) as executor:
        futures = [executor.submit(read_converted_model, converter=convert_slowly) for _ in range(3)]
    assert [future.result() for future in futures] == ["A.TXT"] * 3
    assert fake_hub.downloads == ["a.txt"]


def test_modified_directory_is_converted_again(tmp_path, fake_hub):
    for text in ("one", "three"):
        (tmp_path / "a.txt").write_text(text)
        assert read_converted_model(str(tmp_path)) == text.upper()
    assert fake_hub.downloads == []


@pytest.mark.parametrize("provider_class", [LocalLLM, Piper, SmartTurn, Whisper])
@pytest.mark.parametrize("name", ["missing", "empty", "broken.onnx"])
def test_invalid_path_raises_single_line_error(provider_class, name, tmp_path, capfd):
    (tmp_path / "empty").mkdir()
    (tmp_path / "broken.onnx").write_text("not a model")
    with pytest.raises(ModelError) as error_info:
        asyncio.run(provider_class(tmp_path / name).load())
    assert str(tmp_path / name) in str(error_info.value)
    assert "\n" not in str(error_info.value)
    assert capfd.readouterr() == ("", "")
