"""The rewards' judges of style: linear probes on the unsteered model's own residual. No comparison uses them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch

from steering.activations import record_batches
from steering.errors import InputError
from steering.evaluation.encoders import Reader
from steering.evaluation.judges import Judge
from steering.model.sentences import Sentence
from steering.model.start import start_context
from steering.passes.selection import Choice, for_recording
from trainer.refining.policy import Policy

PROBE = "probe"
EXAMPLES, OF_A_CLASS = 2400, (100, 500)
MOST_TOKENS = 64
REGULARISATION = 5  # scikit-learn's C, times the number of features
QUESTION, VERDICT = '"{text}"\nIs this text {others} or {last}?', "The text is"
VERDICT_DEPTH, VERDICT_EXAMPLES = 0.6, 100  # a share of the blocks, and a count for each class

Classes = Mapping[str, Sequence[str]]  # the sentences of each label
Row = tuple[list[int], tuple[int, ...]]  # the tokens that a probe reads, and those that go before them


def examples_of_a_class(classes: int) -> int:
    return int(np.clip(EXAMPLES // classes, *OF_A_CLASS))


def by_class(sentences: Iterable[tuple[str, str]]) -> Classes:
    classes = defaultdict(list)
    for text, label in sentences:
        classes[str(label)].append(text)
    if len(classes) < 2:
        raise InputError("The reward's judge tells one class from the others, so it needs sentences of two classes.")
    return classes


def token_probe(policy: Policy, classes: Classes) -> Judge:
    """On the mean over a text's tokens, halfway up the model. Each word counts, so it sees a faint style."""
    lm, layer = policy.lm, policy.lm.depth // 2
    start_ids = tuple(start_context(lm, [layer]))
    read = _reader(policy, layer, "mean", lambda tokens: (tokens, start_ids))
    return _fitted(read, classes, examples_of_a_class(len(classes)))


def verdict_probe(policy: Policy, classes: Classes) -> Judge:
    """Where the model, asked for a text's class, is about to name it.

    It weighs the text as a whole. The token probe takes any "not" for negative, and long refining learns to use that.
    """
    lm, (*others, last) = policy.lm, sorted(classes)
    [verdict] = lm.encode([VERDICT])

    def row(tokens: list[int]) -> Row:
        question = QUESTION.format(text=lm.tokenizer.decode(tokens), others=", ".join(others), last=last)
        return verdict, tuple(policy.prompt_ids(question))

    return _fitted(_reader(policy, int(VERDICT_DEPTH * lm.depth), "last", row), classes, VERDICT_EXAMPLES)


def _reader(policy: Policy, layer: int, pooling: str, row: Callable[[list[int]], Row]) -> Reader:
    lm, layers = policy.lm, [layer]

    @cache
    def path() -> Choice:
        return Choice(policy.rounded.passes(layers), None) if policy.rounded else for_recording(lm, layers)

    def read(texts: Sequence[str]) -> np.ndarray:
        encoded = lm.encode([text or "." for text in texts])
        stream = (Sentence(str(place), "", "", *row(tokens[:MOST_TOKENS])) for place, tokens in enumerate(encoded))
        batches = record_batches(lm, stream, layers, [lm.first_token()], pooling, path=path())
        found = {int(own.id): own.vector[0] for batch in batches for own in batch}
        return torch.stack([found[place] for place in range(len(texts))]).double().numpy()

    return read


def _fitted(read: Reader, classes: Classes, count: int) -> Judge:
    """On the first sentences of each class, and only once it is used: a run may never come to a judge's stage."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    @cache
    def model() -> Any:
        texts, labels = zip(*((text, label) for label, own in classes.items() for text in own[:count]), strict=True)
        features = read(texts)
        regression = LogisticRegression(C=REGULARISATION / features.shape[1], class_weight="balanced", max_iter=1000)
        return make_pipeline(StandardScaler(), regression).fit(features, labels)

    return Judge(PROBE, sorted(classes), lambda texts: model().predict_proba(read(texts)))
