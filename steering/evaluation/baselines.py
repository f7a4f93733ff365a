"""What a style vector has to beat: asking in the prompt, a contrast pair, and a random vector."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from torch import Tensor

from steering.activations import record_batches
from steering.means import style_vectors
from steering.model.language_model import LanguageModel
from steering.model.sentences import tokenised
from steering.noise import seeded_noise
from steering.style import StyleVector

UNSTEERED = "unsteered"
PROMPTED = "prompted"
CONTRAST = "contrast"
RANDOM = "random"
TOGETHER = "vector-and-prompt"  # the favoured vector, with the request in the prompt


def contrast_vectors(
    lm: LanguageModel, texts: Mapping[str, str], layers: Sequence[int], start_ids: Sequence[int]
) -> dict[str, StyleVector]:
    """Return vectors from the last token of one text per class, such as "love" minus "hate" (Turner et al. 2023)."""
    sentences = tokenised(lm, [(label, text, label) for label, text in texts.items()], start_ids)
    batches = record_batches(lm, sentences, layers, start_ids, "last")
    styles = style_vectors(activation for batch in batches for activation in batch)
    return {label: replace(style, method=CONTRAST, extra={"text": texts[label]}) for label, style in styles.items()}


def random_like(vector: Tensor, seed: str) -> Tensor:
    """Return a random direction that has the vector's norm at each layer."""
    noise = seeded_noise(vector.shape, seed)
    return noise * vector.norm(dim=-1, keepdim=True) / noise.norm(dim=-1, keepdim=True)
