"""`compare-cache.json`: the slow results so far, each under a digest of what decides it. It is safe to delete."""

import json
import logging
from pathlib import Path
from typing import Any

from steering.files import atomic_write

log = logging.getLogger(__name__)

NAME = "compare-cache.json"
FORMAT = 1


class ComparisonCache:
    def __init__(self, run: Path) -> None:
        self._path = run / NAME
        self.replies: dict[str, Any] = {}
        self.probes: dict[str, Any] = {}
        try:
            stored = json.loads(self._path.read_bytes())
            if stored["format"] == FORMAT:
                self.replies, self.probes = stored["replies"], stored["probes"]
        except FileNotFoundError:
            pass
        except (ValueError, KeyError, TypeError):
            log.warning("%s is damaged, so its work is done again.", self._path)

    def save(self) -> None:
        with atomic_write(self._path) as file:
            file.write(json.dumps({"format": FORMAT, "replies": self.replies, "probes": self.probes}).encode())
