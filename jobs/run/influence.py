"""Why a style vector is what it is: each sentence's share of it."""

from dataclasses import replace

import torch

from jobs.run.folder import Run
from jobs.run.methods import methods_of

MOST_SENTENCES = 20_000  # the first in sample order, so that a very large run is not read whole


def influences(run: Run) -> dict[str, float]:
    """By id, for the sentences in the means of the run's first method: `trained`, or else `activation`.

    A style vector is a multiple of the sum of its class's vectors, each less the mean of all. A sentence's influence
    is its term's share of that sum, along the style vector. So a class's add up to 1, and one that is negative lies on
    the other classes' side of the mean.
    """
    if not (methods := methods_of(run)):
        return {}
    stored = methods[0].stored(run)
    stored.table.refresh()
    sums = stored.class_sums()
    if len(sums.counts) < 2:
        return {}
    mean = torch.stack(list(sums.totals.values())).sum(dim=0) / sums.counts.total()
    centred = {label: total - sums.counts[label] * mean for label, total in sums.totals.items()}
    found = {}
    for keys, labels, vectors in replace(stored, rows=stored.rows.slice(0, MOST_SENTENCES)).batches():
        for key, label, vector in zip(keys, labels, vectors, strict=True):
            if (
                label in centred
                and (share := ((vector - mean) * centred[label]).sum() / centred[label].square().sum()).isfinite()
            ):
                found[key] = float(share)
    return found
