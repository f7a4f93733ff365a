"""What steering does to the residual at one layer: it adds a vector, or takes a direction out.

An edit is a tensor, so that each row of a batch can have its own. One that is as wide as the residual is added. A
removal is wider by two numbers: a threshold along its direction, and whether only what passes that is taken out.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

ADD = "add"
ABLATE = "ablate"
CAP = "cap"
MODES = (ADD, ABLATE, CAP)


def removal(directions: Tensor, strengths: Tensor, thresholds: Tensor | None = None) -> Tensor:
    """Return the edits that take this share of each direction out, or of what passes its threshold.

    `directions` is [layer, hidden] and `thresholds` [layer]. `strengths` is a number, or has one for each row.
    """
    is_cap = torch.full((len(directions),), float(thresholds is not None))
    if thresholds is None:
        thresholds = torch.zeros(len(directions))
    # The direction enters the change twice, so each time it carries the root of the strength.
    scale = strengths.sqrt()[..., None, None]
    scaled = scale * torch.cat([normalize(directions, dim=-1), thresholds[:, None]], dim=-1)
    cap_column = is_cap[:, None].expand(*scaled.shape[:-1], 1)
    return torch.cat([scaled, cap_column], dim=-1)


def change(hidden: Tensor, edit: Tensor) -> Tensor:
    """Return what to add to the residual, [..., hidden]. The edit's other dimensions broadcast over it."""
    width = hidden.shape[-1]
    if edit.shape[-1] == width:
        return edit.to(hidden)
    direction, threshold, is_cap = edit.to(hidden.device).split([width, 1, 1], dim=-1)
    excess = (hidden.float() * direction).sum(dim=-1, keepdim=True) - threshold
    excess = torch.where(is_cap > 0, excess.clamp(min=0), excess)
    return -excess * direction


def stacked(edits: Sequence[Tensor]) -> Tensor:
    """Stack the edits of a batch. Among removals, an unsteered row's zeros are padded to a removal of nothing."""
    width = max(edit.shape[-1] for edit in edits)
    return torch.stack([pad(edit, (0, width - edit.shape[-1])) for edit in edits])


def edited(hidden: Tensor, edit: Tensor) -> Tensor:
    return (hidden + change(hidden, edit)).to(hidden.dtype)
