"""Reads a Hugging Face checkpoint (JSON and safetensors files) without torch."""

import json
from pathlib import Path
from typing import Any

from cueline.extras import require_extra
from cueline.providers.load_progress import set_fraction_done
from cueline.providers.loading import ModelError

with require_extra("local"):
    import ml_dtypes  # noqa: F401 - registers the bfloat16 dtype with numpy
    import numpy as np
    from numpy.typing import NDArray
    from safetensors import safe_open


class Checkpoint:
    """The checkpoint in `directory`. The constructor raises `ModelError` if it has no config or weights."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self.config = self.read_json("config.json")
        self._read_tensor_names: set[str] = set()
        self._shard_paths: dict[str, Path] = {}
        for shard_path in sorted(directory.glob("model*.safetensors")):
            with safe_open(shard_path, "numpy") as shard:
                self._shard_paths |= dict.fromkeys(shard.keys(), shard_path)
        if not self._shard_paths:
            raise ModelError("model.safetensors is missing")

    @property
    def tensor_names(self) -> list[str]:
        """The names of the tensors in all shards."""
        return list(self._shard_paths)

    def read_json(self, filename: str) -> dict[str, Any]:
        """Parse one of the checkpoint's JSON files. Raise `ModelError` if it is missing."""
        path = self._directory / filename
        if not path.is_file():
            raise ModelError(f"{filename} is missing")
        content: dict[str, Any] = json.loads(path.read_bytes())
        return content

    def read_tensor(self, name: str) -> NDArray[np.float32]:
        """Return a tensor as float32, and report the fraction of tensors read as progress."""
        set_fraction_done(len(self._read_tensor_names) / len(self._shard_paths))
        self._read_tensor_names.add(name)
        with safe_open(self._shard_paths[name], "numpy") as shard:
            return np.asarray(shard.get_tensor(name), dtype=np.float32)


def get_vocabulary(tokenizer: dict[str, Any]) -> list[str]:
    """Return the tokens of a parsed tokenizer.json, indexed by token id."""
    tokens_by_id = {token_id: token for token, token_id in tokenizer["model"]["vocab"].items()}
    tokens_by_id |= {added_token["id"]: added_token["content"] for added_token in tokenizer["added_tokens"]}
    return [tokens_by_id[token_id] for token_id in range(len(tokens_by_id))]
