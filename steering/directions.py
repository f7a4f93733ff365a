"""The usual baselines that find a direction in activations: the first principal component, and a linear probe."""

from collections.abc import Callable

import numpy as np
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

# Takes one layer's activations of a class and of the other classes, each [row, hidden], and returns a direction.
FindDirection = Callable[[np.ndarray, np.ndarray], np.ndarray]


def first_component(inside: np.ndarray, outside: np.ndarray) -> np.ndarray:
    """Return the first principal component of the differences between paired rows.

    As in repeng, the differences are centred, so their mean plays no part.
    """
    pairs = min(len(inside), len(outside))
    differences = inside[:pairs] - outside[:pairs]
    return PCA(1, random_state=0).fit(differences).components_[0]


def probe_weights(inside: np.ndarray, outside: np.ndarray) -> np.ndarray:
    """Return the weights of a logistic regression on standardised features, converted to the residual's units."""
    scaler = StandardScaler()
    features = scaler.fit_transform(np.concatenate([inside, outside]))
    is_inside = np.arange(len(features)) < len(inside)
    regression = LogisticRegression(C=10 / features.shape[1], class_weight="balanced", max_iter=1000)
    return regression.fit(features, is_inside).coef_[0] / scaler.scale_


def direction_vector(find: FindDirection, inside: np.ndarray, outside: np.ndarray) -> np.ndarray:
    """Return a vector, [layer, hidden], from the activations of a class and of the others, [row, layer, hidden].

    Each layer's direction points to the class, and is as long as the distance between the two means along it.
    """
    rows = []
    for layer in range(inside.shape[1]):
        direction = find(inside[:, layer], outside[:, layer])
        unit = direction / max(np.linalg.norm(direction), 1e-30)
        mean_difference = inside[:, layer].mean(axis=0) - outside[:, layer].mean(axis=0)
        rows.append(unit * (unit @ mean_difference))
    return np.array(rows, np.float32)
