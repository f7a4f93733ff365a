"""The reward's judge of style: a linear probe on the unsteered model's own residual. No comparison uses it."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
import torch

from steering.activations import record_batches
from steering.errors import InputError
from steering.evaluation.judges import Judge
from steering.model.language_model import LanguageModel
from steering.model.sentences import Sentence
from steering.model.start import start_context
from steering.passes.rounded import Rounded
from steering.passes.selection import Choice, for_recording

PROBE = "probe"
EXAMPLES, OF_A_CLASS = 2400, (100, 500)
MOST_TOKENS = 64
REGULARISATION = 5  # scikit-learn's C, times the number of features


def examples_of_a_class(classes: int) -> int:
    return int(np.clip(EXAMPLES // classes, *OF_A_CLASS))


def probe_judge(lm: LanguageModel, sentences: Iterable[tuple[str, str]], rounded: Rounded | None = None) -> Judge:
    """On the mean over a text's tokens, halfway up the model. It is fitted on the first sentences of each class."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    classes = defaultdict(list)
    for text, label in sentences:
        classes[str(label)].append(text)
    if len(classes) < 2:
        raise InputError("The reward's judge tells one class from the others, so it needs sentences of two classes.")
    examples = [(text, label) for label, own in classes.items() for text in own[: examples_of_a_class(len(classes))]]
    layers = [lm.depth // 2]
    start_ids = start_context(lm, layers)
    path = Choice(rounded.passes(layers), None) if rounded else for_recording(lm, layers)

    def read(texts: Sequence[str]) -> np.ndarray:
        rows = enumerate(lm.encode([text or "." for text in texts]))
        stream = (Sentence(str(row), "", "", ids[:MOST_TOKENS], tuple(start_ids)) for row, ids in rows)
        batches = record_batches(lm, stream, layers, start_ids, "mean", path=path)
        found = {int(own.id): own.vector[0] for batch in batches for own in batch}
        return torch.stack([found[row] for row in range(len(texts))]).double().numpy()

    texts, labels = zip(*examples, strict=True)
    regression = LogisticRegression(C=REGULARISATION / lm.width, class_weight="balanced", max_iter=1000)
    model = make_pipeline(StandardScaler(), regression).fit(read(texts), labels)
    return Judge(PROBE, regression.classes_.tolist(), lambda texts: model.predict_proba(read(texts)))
