"""Converts a SmolLM2 or SmolLM3 checkpoint to the GGUF format of llama.cpp."""

from pathlib import Path
from typing import Any

from cueline.extras import require_extra
from cueline.providers._local.checkpoint import Checkpoint, get_vocabulary
from cueline.providers.loading import ModelError

with require_extra("local"):
    import gguf
    import numpy as np
    from numpy.typing import NDArray

FILE_PATTERNS = ("config.json", "tokenizer.json", "model*.safetensors")
FORMAT_VERSION = "gguf-1"
OUTPUT_FILENAME = "model.gguf"

# Maps the model type and vocabulary size to the architecture and the name of llama.cpp's pre-tokenizer.
_MODEL_FAMILIES = {
    ("llama", 49152): (gguf.MODEL_ARCH.LLAMA, "smollm"),
    ("smollm3", 128256): (gguf.MODEL_ARCH.SMOLLM3, "smaug-bpe"),
}
_MIN_HIDDEN_SIZE_FOR_4_BITS = 2048


def convert_checkpoint(input_directory: Path, output_directory: Path) -> None:
    """Write `OUTPUT_FILENAME` to `output_directory`. Raise `ModelError` if the input is not SmolLM."""
    checkpoint = Checkpoint(input_directory)
    config = checkpoint.config
    family = _MODEL_FAMILIES.get((config.get("model_type", ""), config.get("vocab_size", 0)))
    if family is None:
        raise ModelError("only SmolLM2 and SmolLM3 can be converted; for other models, pass a .gguf file")
    architecture, pre_tokenizer = family

    writer = gguf.GGUFWriter(output_directory / OUTPUT_FILENAME, gguf.MODEL_ARCH_NAMES[architecture])
    writer.add_name("SmolLM")
    _add_hyperparameters(writer, config)
    _add_tokenizer(writer, checkpoint, pre_tokenizer)
    _add_weights(writer, checkpoint, architecture)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()


def _add_hyperparameters(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])
    writer.add_rope_freq_base(config["rope_theta"])


def _add_tokenizer(writer: gguf.GGUFWriter, checkpoint: Checkpoint, pre_tokenizer: str) -> None:
    tokenizer = checkpoint.read_json("tokenizer.json")
    tokens = get_vocabulary(tokenizer)
    token_types = [gguf.TokenType.NORMAL] * len(tokens)
    for added_token in tokenizer["added_tokens"]:
        token_types[added_token["id"]] = (
            gguf.TokenType.CONTROL if added_token["special"] else gguf.TokenType.USER_DEFINED
        )
    merges = [pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer["model"]["merges"]]

    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre_tokenizer)
    writer.add_token_list(tokens)
    writer.add_token_types(token_types)
    writer.add_token_merges(merges)
    writer.add_bos_token_id(checkpoint.config["bos_token_id"])
    writer.add_eos_token_id(checkpoint.config["eos_token_id"])
    writer.add_add_bos_token(False)


def _add_weights(writer: gguf.GGUFWriter, checkpoint: Checkpoint, architecture: gguf.MODEL_ARCH) -> None:
    config = checkpoint.config
    name_map = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    head_size = config["hidden_size"] // config["num_attention_heads"]
    # Small models lose too much accuracy at 4 bits, and are fast enough at 8 bits.
    is_small_model = config["hidden_size"] < _MIN_HIDDEN_SIZE_FOR_4_BITS

    for source_name in checkpoint.tensor_names:
        name = name_map.get_name(source_name, try_suffixes=[".weight"])
        if name is None:
            raise ModelError(f"unexpected tensor {source_name}")
        weights = checkpoint.read_tensor(source_name)
        if weights.ndim == 1:
            writer.add_tensor(name, weights)
            continue
        if ".attn_q." in name or ".attn_k." in name:
            weights = _interleave_rotary_halves(weights, head_size)
        needs_8_bits = is_small_model or not name.startswith("blk.")
        quantization_type = gguf.GGMLQuantizationType.Q8_0 if needs_8_bits else gguf.GGMLQuantizationType.Q4_0
        writer.add_tensor(name, gguf.quantize(weights, quantization_type), raw_dtype=quantization_type)


def _interleave_rotary_halves(weights: NDArray[np.float32], head_size: int) -> NDArray[np.float32]:
    """Reorder rows for RoPE. Checkpoints pair row i with i + head_size / 2, and llama.cpp with i + 1."""
    row_indexes = np.arange(len(weights)).reshape(-1, 2, head_size // 2)
    return weights[row_indexes.transpose(0, 2, 1).ravel()]
