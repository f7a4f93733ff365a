"""The outside world: corpora, the run folder and its workers. `jobs.api` and the `stylevec` command are public."""

import os

__all__ = ["api"]

# Arrow's own allocator keeps what it frees, so a long run's peak would grow. It is chosen when Arrow is imported.
os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
