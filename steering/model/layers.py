"""Which layers to steer. Layer N is the output of the 0-based decoder block N, before any final norm."""

from collections.abc import Iterable

from steering.errors import InputError


def choose_layers(layers: Iterable[int] | None, depth: int) -> tuple[int, ...]:
    """The layers asked for, checked and in order; by default the paper's 18, 19, 20 of 32, scaled to `depth`."""
    if layers is None:
        middle = round(depth * 19 / 32)
        return tuple(layer for layer in (middle - 1, middle, middle + 1) if 0 <= layer < depth)
    chosen = tuple(sorted(set(layers)))
    if not chosen:
        raise InputError(f"No layer was given. Choose from 0 to {depth - 1}.")
    for layer in chosen:
        if not 0 <= layer < depth:
            raise InputError(f"There is no layer {layer}: the model has {depth} blocks. Choose from 0 to {depth - 1}.")
    return chosen
