"""The outside world: corpora, the run folder and its workers. `jobs.api` and the `stylevec` command are public."""

import os

__all__ = ["api"]
__version__ = "0.1.0"

# Arrow's own allocator keeps what it frees, so a long run's peak would grow. It is chosen when Arrow is imported.
os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
# oneDNN and torch's wrapper each keep a kernel for 1,024 shapes. Packed batches seldom repeat one, so they only grow.
# Sixteen hold the shapes of one pass.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "16")
os.environ.setdefault("LRU_CACHE_CAPACITY", "16")
