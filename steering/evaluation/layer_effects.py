"""Where a style can be steered: what each layer's activation vector does to the likelihood of held-out sentences."""

from collections.abc import Callable, Sequence
from itertools import chain, zip_longest

import torch

from steering.activations import Activation
from steering.evaluation.answering import Answerer
from steering.evaluation.intervals import Estimate, estimate
from steering.means import ClassSums
from steering.model.language_model import LanguageModel
from steering.model.start import residual_rms

SHARE = 0.1  # of the residual's size, for every layer's vector
MOST_TESTED = 48  # sentences
TESTED_SHARE = 0.25  # of each class


def layer_effects(
    lm: LanguageModel, activations: Sequence[Activation], on_layer: Callable[[], object] = lambda: None
) -> list[Estimate]:
    """For each layer, the nats a token that a sentence gains under its class's vector, over those under another's.

    The activations are of all layers. The sentences that are tested enter no vector.
    """
    classes: dict[str, list[Activation]] = {}
    for activation in activations:
        classes.setdefault(activation.label, []).append(activation)
    spare = [members[: int(TESTED_SHARE * len(members))] for members in classes.values()]
    tested = [activation for activation in chain(*zip_longest(*spare)) if activation][:MOST_TESTED]
    tested_ids = {activation.id for activation in tested}

    sums = ClassSums()
    for activation in activations:
        if activation.id not in tested_ids:
            sums.add([activation.label], activation.vector[None])
    styles = sums.styles(method="activation", model=lm.name, layers=range(lm.depth))
    labels = list(styles)
    tested = [activation for activation in tested if activation.label in styles]
    rivals = [labels[labels.index(activation.label) - 1] for activation in tested]
    steered_by = [activation.label for activation in tested] + rivals
    vectors = torch.stack([styles[label].vector for label in steered_by])
    sizes = SHARE * torch.tensor(residual_rms(lm, range(lm.depth)))[:, None] * lm.width**0.5
    vectors = sizes * torch.nn.functional.normalize(vectors, dim=-1)

    prompts = [activation.start_ids for activation in tested] * 2
    sentences = [activation.token_ids for activation in tested] * 2
    answerer = Answerer(lm, [], None, None, 0)
    effects = []
    for layer in range(lm.depth):
        answerer.layers = [layer]
        likelihoods = answerer.log_likelihoods(prompts, vectors[:, layer : layer + 1], sentences)
        pairs = zip(likelihoods[: len(tested)], likelihoods[len(tested) :], sentences, strict=False)
        effects.append(estimate([(own - rival) / len(tokens) for own, rival, tokens in pairs]))
        on_layer()
    return effects
