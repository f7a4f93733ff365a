"""Why a style vector is what it is: each sentence's share of it."""

from dataclasses import replace

import torch

from jobs.run.folder import Run
from jobs.run.methods import methods_of

MOST_SENTENCES = 20_000  # the first in sample order, so that a very large run is not read whole


def influences(run: Run) -> dict[str, float]:
    """Return each sentence's influence by id, for the run's first method: `trained`, or else `activation`.

    A style vector is a multiple of the sum of its class's vectors, each less the mean of all. A sentence's influence
    is its term's share of that sum, along the style vector. So the influences in a class add up to 1, and a sentence
    with a negative one lies on the other classes' side of the mean.
    """
    methods = methods_of(run)
    if not methods:
        return {}
    stored = methods[0].stored(run)
    stored.table.refresh()
    sums = stored.class_sums()
    if len(sums.counts) < 2:
        return {}
    mean = torch.stack(list(sums.totals.values())).sum(dim=0) / sums.counts.total()
    centred_sums = {label: total - sums.counts[label] * mean for label, total in sums.totals.items()}

    sample = replace(stored, rows=stored.rows.slice(0, MOST_SENTENCES))
    shares = {}
    for keys, labels, vectors in sample.batches():
        for key, label, vector in zip(keys, labels, vectors, strict=True):
            if label not in centred_sums:
                continue
            class_sum = centred_sums[label]
            share = ((vector - mean) * class_sum).sum() / class_sum.square().sum()
            if share.isfinite():
                shares[key] = float(share)
    return shares
