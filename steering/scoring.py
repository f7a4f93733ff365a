"""Reading a style: how far a text's residual lies along a vector."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from steering.activations import POOLINGS
from steering.errors import InputError
from steering.model.language_model import LanguageModel
from steering.model.prompts import Prompt
from steering.model.sentences import Sentence, tokenised
from steering.model.start import plain_residuals, start_context
from steering.passes.batching import Batcher, default_batch_tokens, positions, sorted_windows
from steering.passes.selection import for_recording
from steering.style import StyleVector


@dataclass(frozen=True)
class TextScore:
    """What one vector reads in one text.

    Attributes:
        text: The text.
        score: 0 is a text without the style, and 1 is the vector's own length further along it. For a vector of
            activations that is the mean of its class.
        tokens: The text's tokens, which join up to it.
        token_scores: Each token's score.
    """

    text: str
    score: float
    tokens: list[str] = field(repr=False)
    token_scores: list[float] = field(repr=False)


def score(
    lm: LanguageModel, texts: Iterable[str | tuple[str, Prompt]], style: StyleVector, *, pooling: str | None = None
) -> list[TextScore]:
    """Return each text's projection on the vector, in the order of the texts.

    Args:
        lm: The frozen model.
        texts: Each a text, or a pair of a text and the prompt that it answers.
        style: The vector.
        pooling: "last" scores a text by its last token, and "mean" by the mean over its tokens. By default it is the
            vector's own pooling, or else the mean.
    """
    if isinstance(texts, str):
        raise InputError("Give the texts as a list.")
    pairs = [(text, None) if isinstance(text, str) else text for text in texts]
    scorer = Scorer(lm, [style], pooling)
    rows = ((str(place), text, "", prompt) for place, (text, prompt) in enumerate(pairs))
    found = {}
    for sentence, scores in scorer.token_scores(tokenised(lm, rows, scorer.start_ids)):
        [pooled_score] = scorer.pooled(scores)
        found[sentence.id] = TextScore(sentence.text, pooled_score, token_texts(lm, sentence), scores[:, 0].tolist())
    for place, (text, _) in enumerate(pairs):
        if str(place) not in found:
            raise InputError(f"Text {place}, {text[:40]!r}, is empty or too long. `stylevec score` cuts long texts.")
    return [found[str(place)] for place in range(len(pairs))]


class Scorer:
    """Several vectors read each text in one pass, which ends at the highest of their layers."""

    def __init__(self, lm: LanguageModel, styles: Sequence[StyleVector], pooling: str | None = None) -> None:
        if pooling not in (None, *POOLINGS):
            raise InputError(f"Unknown pooling {pooling!r}. Choose from: {', '.join(POOLINGS)}.")
        for style in styles:
            style.require_fit(lm.model.config, lm.name)
        self._lm = lm
        self._poolings = [pooling or style.pooling or "mean" for style in styles]
        self._layers = sorted({layer % lm.depth for style in styles for layer in style.layers})
        self.start_ids = start_context(lm, self._layers)

        # Each style's score is one product with the residuals of all layers, less an offset.
        self._weights = torch.zeros(len(styles), len(self._layers), lm.width)
        self._offsets = torch.zeros(len(styles))
        for place, style in enumerate(styles):
            vector = style.scaled(1)
            if not vector.any():
                raise InputError(f"The vector {style.label!r} is all zeros, and reads nothing.")
            layers = [layer % lm.depth for layer in style.layers]
            zero_points = style.zero_points() if style.baseline else torch.tensor(plain_baseline(lm, layers, vector))
            self._weights[place, [self._layers.index(layer) for layer in layers]] = vector / vector.square().sum()
            self._offsets[place] = zero_points @ vector.norm(dim=-1) / vector.square().sum()

    def token_scores(self, sentences: Iterable[Sentence]) -> Iterator[tuple[Sentence, Tensor]]:
        """Yield each sentence with its scores, [token, style]. They come by length, some thousands at a time."""
        path = for_recording(self._lm, self._layers)
        weights = self._weights.flatten(1).T.to(self._lm.device)

        def read(batch: list[Sentence]) -> list[tuple[Sentence, Tensor]]:
            rows = [[*sentence.start_ids, *sentence.token_ids] for sentence in batch]
            residuals = path.passes.prefill(rows, record=True).residuals
            lengths = [len(sentence.token_ids) for sentence in batch]
            tokens = torch.cat([row[-length:] for row, length in zip(residuals, lengths, strict=True)])
            scores = (tokens.flatten(1) @ weights).cpu() - self._offsets
            return list(zip(batch, scores.split(lengths), strict=True))

        windows = sorted_windows(sentences, self._lm.device)
        budget = default_batch_tokens(self._lm)
        batcher = Batcher(windows, positions, budget, is_packed=path.passes.is_packed, mostly_repeats=path.sharing)
        for batch in batcher.map(read):
            yield from batch

    def pooled(self, scores: Tensor) -> list[float]:
        """Return a sentence's score by each style."""
        by_pooling = {"last": scores[-1].tolist(), "mean": scores.mean(dim=0).tolist()}
        return [by_pooling[pooling][place] for place, pooling in enumerate(self._poolings)]


def baseline_of(vector: Tensor, residual: Tensor) -> tuple[float, ...]:
    """Return the length of a residual along a vector, for each layer. Both are [layer, hidden]."""
    lengths = (torch.nn.functional.normalize(vector, dim=-1) * residual).sum(dim=-1)
    return tuple(float(f"{length:.5g}") for length in lengths.tolist())


def plain_baseline(lm: LanguageModel, layers: Sequence[int], vector: Tensor) -> tuple[float, ...]:
    """Return the baseline for a vector that has no other class, from built-in text.

    It takes the median over the tokens, so that the huge residual of an attention sink does not count.
    """
    ascending = sorted(layers)
    usual = plain_residuals(lm, ascending)[1:].median(dim=0).values
    return baseline_of(vector, usual[[ascending.index(layer) for layer in layers]])


def token_texts(lm: LanguageModel, sentence: Sentence) -> list[str]:
    """Return the text of each token. A character that takes several tokens goes with the last of them."""
    context = list(sentence.start_ids[-1:])

    def text_of(count: int) -> str:
        return lm.tokenizer.decode(context + sentence.token_ids[:count], clean_up_tokenization_spaces=False)

    pieces = []
    written = len(text_of(0))
    for count in range(1, len(sentence.token_ids) + 1):
        text = text_of(count)
        if count < len(sentence.token_ids):
            text = text.rstrip("\N{REPLACEMENT CHARACTER}")
        pieces.append(text[written:])
        written = max(written, len(text))
    return pieces
