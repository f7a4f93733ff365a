"""The small models that read answers: a sentence embedder, and text classifiers."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification

from steering.errors import InputError
from steering.model.architecture import context_length
from steering.model.devices import without_cudnn_attention
from steering.model.loading import explaining_load_errors, load_tokenizer
from steering.passes.batching import Batcher
from steering.passes.linear import OneDnnLinear
from steering.passes.products import has_onednn

BATCH_ROWS = 64
MOST_TOKENS = 256

Encoder = Callable[[Sequence[str]], np.ndarray]  # from texts to an array with one row for each


def encoder_config(name: str) -> Any:
    with explaining_load_errors(name, None):
        return AutoConfig.from_pretrained(name, trust_remote_code=False)


def classifier_labels(name: str) -> list[str]:
    config = encoder_config(name)
    if not any(kind.endswith("SequenceClassification") for kind in config.architectures or ()):
        raise InputError(f"{name} is not a text classifier. Name one as --judge, or `embedding`, `ngrams` or `vader`.")
    return [config.id2label[index] for index in range(config.num_labels)]


def load_embedder(name: str, device: torch.device) -> Encoder:
    """Return a reader of each text's mean last hidden state at unit length, as sentence-transformers are trained."""

    def pool(output: Any, mask: Tensor) -> Tensor:
        summed = (output.last_hidden_state * mask[..., None]).sum(dim=1)
        return torch.nn.functional.normalize(summed)

    return _reader(name, AutoModel, device, pool)


def load_classifier(name: str, device: torch.device) -> Encoder:
    """Return a reader of each text's probability for each of `classifier_labels`."""
    config = encoder_config(name)
    is_exclusive = config.num_labels > 1 and config.problem_type != "multi_label_classification"

    def probabilities(output: Any, _: Tensor) -> Tensor:
        return output.logits.softmax(dim=-1) if is_exclusive else output.logits.sigmoid()

    return _reader(name, AutoModelForSequenceClassification, device, probabilities)


def _reader(name: str, model_class: Any, device: torch.device, finish: Callable[[Any, Tensor], Tensor]) -> Encoder:
    with explaining_load_errors(name, None):
        tokenizer = load_tokenizer(name)
        options = {"dtype": torch.float32, "device_map": {"": device}, "use_kernels": False, "trust_remote_code": False}
        model = model_class.from_pretrained(name, **options).eval()
    if device.type == "cpu" and has_onednn():
        for module in model.modules():
            if type(module) is torch.nn.Linear:
                module.forward = OneDnnLinear(module.weight, module.bias).forward  # type: ignore[assignment]

    max_tokens = min(MOST_TOKENS, tokenizer.model_max_length, context_length(model.config) or MOST_TOKENS)
    if tokenizer.pad_token is None and model_class is AutoModel:  # pooling masks it, but a classifier would read it
        tokenizer.pad_token = tokenizer.eos_token
        tokenizer.padding_side = "right"
    can_pad = tokenizer.pad_token is not None
    batch_rows = BATCH_ROWS if can_pad else 1

    @torch.inference_mode()
    @without_cudnn_attention()
    def read_batch(texts: list[str]) -> np.ndarray:
        filled = [text or "." for text in texts]  # some tokenizers make no token of an empty text
        batch = tokenizer(filled, padding=can_pad, truncation=True, max_length=max_tokens, return_tensors="pt")
        batch = batch.to(device)
        return finish(model(**batch), batch.attention_mask).cpu().numpy()

    def read(texts: Sequence[str]) -> np.ndarray:
        order = np.argsort(list(map(len, texts)), kind="stable")
        by_length = [texts[row] for row in order]
        # The texts are not tokenised yet, so each one is budgeted at the maximum length.
        batcher = Batcher([by_length], lambda _: max_tokens, max_tokens * batch_rows)
        outputs = np.concatenate(list(batcher.map(read_batch)))
        return outputs[np.argsort(order)]

    return cached_reader(read)


def cached_reader(read: Encoder) -> Encoder:
    """Wrap a reader so that it reads each text only once."""
    cache: dict[str, np.ndarray] = {}

    def read_cached(texts: Sequence[str]) -> np.ndarray:
        unread = [text for text in dict.fromkeys(texts) if text not in cache]
        if unread:
            cache.update(zip(unread, read(unread), strict=True))
        return np.stack([cache[text] for text in texts])

    return read_cached
