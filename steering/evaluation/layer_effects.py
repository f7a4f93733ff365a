"""Where a style can be steered: what each layer's activation vector does to the likelihood of held-out sentences."""

from collections.abc import Callable, Sequence

import torch

from steering.activations import Activation
from steering.evaluation.answering import Answerer
from steering.evaluation.intervals import Estimate, estimate
from steering.interleaving import interleaved
from steering.means import ClassSums
from steering.model.language_model import LanguageModel
from steering.model.start import residual_rms

SHARE = 0.1  # of the residual's size, for every layer's vector
MOST_TESTED = 48  # sentences
TESTED_SHARE = 0.25  # of each class


def layer_effects(
    lm: LanguageModel, activations: Sequence[Activation], on_layer: Callable[[], object] = lambda: None
) -> list[Estimate]:
    """Return, for each layer, how much likelier a sentence is under its class's vector than under another class's.

    The effect is in nats per token. The activations are of all layers. The tested sentences enter no vector.
    """
    tested = _test_sentences(activations)
    tested_ids = {activation.id for activation in tested}

    sums = ClassSums()
    for activation in activations:
        if activation.id not in tested_ids:
            sums.add([activation.label], activation.vector[None])
    styles = sums.styles(method="activation", model=lm.name, layers=range(lm.depth))
    tested = [activation for activation in tested if activation.label in styles]

    # Each sentence has two rows: one in the first half under its class's vector, and one in the second under a rival's.
    labels = list(styles)
    true_labels = [activation.label for activation in tested]
    rival_labels = [labels[labels.index(label) - 1] for label in true_labels]
    prompts = [activation.start_ids for activation in tested] * 2
    sentences = [activation.token_ids for activation in tested] * 2
    vectors = torch.stack([styles[label].vector for label in true_labels + rival_labels])
    norms = SHARE * torch.tensor(residual_rms(lm, range(lm.depth)))[:, None] * lm.width**0.5
    vectors = norms * torch.nn.functional.normalize(vectors, dim=-1)

    answerer = Answerer(lm, layers=[], template=None, system=None, max_new_tokens=0)
    effects = []
    for layer in range(lm.depth):
        answerer.layers = [layer]
        likelihoods = answerer.log_likelihoods(prompts, vectors[:, layer : layer + 1], sentences)
        under_true = likelihoods[: len(tested)]
        under_rival = likelihoods[len(tested) :]
        gains = [(under_true[row] - under_rival[row]) / len(sentences[row]) for row in range(len(tested))]
        effects.append(estimate(gains))
        on_layer()
    return effects


def _test_sentences(activations: Sequence[Activation]) -> list[Activation]:
    """Return the sentences to hold out, taken from the classes in turn."""
    classes: dict[str, list[Activation]] = {}
    for activation in activations:
        classes.setdefault(activation.label, []).append(activation)
    candidates = [members[: int(TESTED_SHARE * len(members))] for members in classes.values()]
    return interleaved(candidates)[:MOST_TESTED]
