"""Fetching a model into the cache without loading it, since a login node has little memory."""

import json
from contextlib import suppress
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from transformers import AutoConfig, AutoTokenizer

from steering.errors import InputError
from steering.model import architecture
from steering.model.loading import explained

# In the order in which transformers looks. A repository may have several, and only one is needed.
WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")


def fetch_model(name: str, revision: str | None = None, *, trust_remote_code: bool = False) -> None:
    """For a folder, or with no network, this checks that every file is there."""

    def fetched(file: str) -> Path | None:
        if Path(name).is_dir():
            return Path(name, file) if Path(name, file).is_file() else None
        with suppress(EntryNotFoundError):
            return Path(str(hf_hub_download(name, file, revision=revision)))
        return None

    with explained(name, revision):
        config = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=trust_remote_code)
        AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=trust_remote_code)
        if trust_remote_code:
            with torch.device("meta"):  # this fetches the model's code
                architecture.auto_class(config, name).from_config(config, trust_remote_code=True)
        fetched("generation_config.json")
        weights = next(filter(None, map(fetched, WEIGHTS)), None)
        shards = json.loads(weights.read_bytes())["weight_map"] if weights and weights.suffix == ".json" else {}
        missing = [shard for shard in sorted(set(shards.values())) if not fetched(shard)]
    if missing or not weights:
        raise InputError(
            f"{name} lacks {missing[0] if missing else WEIGHTS[0]}. Check that the model's files are whole, and for a "
            "hub model that this node has a network."
        )
