"""How processes that hold one model between them take the same branches."""

from collections.abc import Callable
from dataclasses import dataclass

from steering.errors import InputError


@dataclass(frozen=True)
class Lockstep:
    """The processes of a sharded model must call the same modules in the same order, or get wrong numbers silently.

    So a loop asks `any` before each call of the model, and one with nothing to do runs a dummy row.
    """

    poll: Callable[[bool], bool] | None = None  # None for a process that has the model to itself

    def any(self, wish: bool) -> bool:
        """Whether any process wishes it."""
        return self.poll(wish) if self.poll else wish

    def allow_retry(self) -> None:
        """Call on running out of memory. The others are in the middle of a pass, so only a lone process may retry."""
        if self.poll:
            raise InputError("Out of memory with a sharded model. Resume with a smaller --batch-tokens.")


ALONE = Lockstep()
