"""Converts a Whisper checkpoint to the CTranslate2 format that faster-whisper runs, quantized to int8."""

import shutil
from pathlib import Path
from typing import Any

from cueline.extras import require_extra
from cueline.providers._local.checkpoint import Checkpoint, get_vocabulary
from cueline.providers.loading import ModelError

with require_extra("local"):
    import numpy as np
    from ctranslate2.specs import WhisperSpec

FILE_PATTERNS = (
    "config.json",
    "generation_config.json",
    "preprocessor_config.json",
    "tokenizer.json",
    "vocabulary.*",
    "model.safetensors",
    "model-*.safetensors",
    "model.bin",
)
FORMAT_VERSION = "ctranslate2-1"

_TIMESTAMP_TOKENS_PER_SECOND = 50


def is_converted(directory: Path) -> bool:
    """Return whether `directory` already contains a CTranslate2 model."""
    return (directory / "model.bin").is_file()


def convert_checkpoint(input_directory: Path, output_directory: Path) -> None:
    """Write a CTranslate2 model to `output_directory`. Raise `ModelError` if the input is not Whisper."""
    if is_converted(input_directory):
        _copy_files(input_directory, output_directory, *FILE_PATTERNS)
        return
    checkpoint = Checkpoint(input_directory)
    config = checkpoint.config
    if config.get("model_type") != "whisper":
        raise ModelError(f"model_type must be 'whisper', got {config.get('model_type')!r}")

    spec = WhisperSpec(
        config["encoder_layers"],
        config["encoder_attention_heads"],
        config["decoder_layers"],
        config["decoder_attention_heads"],
    )
    _WeightLoader(checkpoint, "model.encoder").fill_encoder(spec.encoder)
    _WeightLoader(checkpoint, "model.decoder").fill_decoder(spec.decoder)

    tokens = get_vocabulary(checkpoint.read_json("tokenizer.json"))
    timestamp_count = config["vocab_size"] - len(tokens)
    timestamp_tokens = (f"<|{index / _TIMESTAMP_TOKENS_PER_SECOND:.2f}|>" for index in range(timestamp_count))
    spec.register_vocabulary([*tokens, *timestamp_tokens])
    generation_config = checkpoint.read_json("generation_config.json")
    spec.config.suppress_ids = generation_config.get("suppress_tokens", [])
    spec.config.suppress_ids_begin = generation_config.get("begin_suppress_tokens", [])
    spec.config.lang_ids = sorted(generation_config.get("lang_to_id", {}).values())

    spec.validate()
    spec.optimize("int8")
    spec.save(str(output_directory))
    _copy_files(input_directory, output_directory, "tokenizer.json", "preprocessor_config.json")


def _copy_files(input_directory: Path, output_directory: Path, *patterns: str) -> None:
    for pattern in patterns:
        for path in input_directory.glob(pattern):
            shutil.copyfile(path, output_directory / path.name)


class _WeightLoader:
    """Copies the checkpoint's tensors under `prefix` into a CTranslate2 model specification."""

    def __init__(self, checkpoint: Checkpoint, prefix: str) -> None:
        self._checkpoint = checkpoint
        self._prefix = prefix

    def fill_encoder(self, encoder: Any) -> None:
        self._fill_linear(encoder.conv1, "conv1")
        self._fill_linear(encoder.conv2, "conv2")
        self._fill_layer_stack(encoder)

    def fill_decoder(self, decoder: Any) -> None:
        decoder.embeddings.weight = self._read_tensor("embed_tokens.weight")
        decoder.projection.weight = decoder.embeddings.weight
        self._fill_layer_stack(decoder)
        for layer_index, layer in enumerate(decoder.layer):
            name = f"layers.{layer_index}.encoder_attn"
            query, key_value, output = layer.attention.linear
            self._fill_linear(query, f"{name}.q_proj")
            self._fill_linear(key_value, f"{name}.k_proj", f"{name}.v_proj")
            self._fill_linear(output, f"{name}.out_proj")
            self._fill_layer_norm(layer.attention, f"{name}_layer_norm")

    def _fill_layer_stack(self, stack: Any) -> None:
        stack.position_encodings.encodings = self._read_tensor("embed_positions.weight")
        self._fill_layer_norm(stack, "layer_norm")
        for layer_index, layer in enumerate(stack.layer):
            name = f"layers.{layer_index}"
            query_key_value, output = layer.self_attention.linear
            self._fill_linear(query_key_value, *(f"{name}.self_attn.{letter}_proj" for letter in "qkv"))
            self._fill_linear(output, f"{name}.self_attn.out_proj")
            self._fill_layer_norm(layer.self_attention, f"{name}.self_attn_layer_norm")
            self._fill_linear(layer.ffn.linear_0, f"{name}.fc1")
            self._fill_linear(layer.ffn.linear_1, f"{name}.fc2")
            self._fill_layer_norm(layer.ffn, f"{name}.final_layer_norm")

    def _fill_linear(self, linear: Any, *names: str) -> None:
        """Concatenate the layers `names` into `linear`. Whisper's key projections have no bias."""
        weights = [self._read_tensor(f"{name}.weight") for name in names]
        biases = [
            np.zeros(len(weight), np.float32)
            if name.endswith("k_proj")
            else self._read_tensor(f"{name}.bias")
            for name, weight in zip(names, weights, strict=True)
        ]
        linear.weight = np.concatenate(weights)
        linear.bias = np.concatenate(biases)

    def _fill_layer_norm(self, layer_spec: Any, name: str) -> None:
        layer_spec.layer_norm.gamma = self._read_tensor(f"{name}.weight")
        layer_spec.layer_norm.beta = self._read_tensor(f"{name}.bias")

    def _read_tensor(self, name: str) -> Any:
        return self._checkpoint.read_tensor(f"{self._prefix}.{name}")
