"""The options of sbatch that stylevec must understand. Any other is passed on unread."""

import os
import re
import signal
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from jobs.settings import CompareSettings, JobSettings
from jobs.wording import duration
from steering.errors import InputError

Submittable = JobSettings | CompareSettings

WARNINGS = ("USR1", "USR2")
LEAD_SECONDS = 120
SHORTEST_ROUND_SECONDS = 120  # the warning may come a minute early, and a model must load


class Array(NamedTuple):
    shards: int
    at_once: str  # sbatch's `%N`, or nothing


class WarningSignal(NamedTuple):
    name: str
    lead_seconds: int


DEFAULT_WARNING = WarningSignal(WARNINGS[0], LEAD_SECONDS)


@dataclass(frozen=True, kw_only=True)
class SlurmSettings:
    """Each field is the flag of `stylevec submit` with the same name."""

    partition: str | None = None
    account: str | None = None
    time: str | None = None
    nodes: str | None = None
    mem: str | None = None
    gpus_per_node: str | None = None
    gpus: str | None = None
    gres: str | None = None
    ntasks: str | None = None
    ntasks_per_node: str | None = None
    array: Array | None = None
    signal: WarningSignal = DEFAULT_WARNING
    output: str | None = None
    passed_on: Sequence[str] = ()
    setup: Sequence[str] = ()
    max_requeues: int = 100
    apptainer: str | None = None

    def __post_init__(self) -> None:
        limit, lead = limit_seconds(self.time or ""), self.signal.lead_seconds
        if limit and limit < lead + SHORTEST_ROUND_SECONDS:
            raise InputError(
                f"--time {self.time} leaves no time to work: the job stops to save {duration(lead)} before its limit. "
                f"Give --time {-(-(lead + SHORTEST_ROUND_SECONDS) // 60)} or more, or a later warning with --signal."
            )

    def option(self, name: str) -> str | None:
        """The value of any of sbatch's options. sbatch prefers its own variables to a script's lines."""
        value = getattr(self, name.replace("-", "_"), None)
        for word, following in pairwise([*self.passed_on, ""]):
            if word == f"--{name}" or (name, word) == ("cpus-per-task", "-c"):
                value = following
            elif word.startswith(f"--{name}=") or (name == "cpus-per-task" and re.fullmatch(r"-c\d+", word)):
                value = word.partition("=")[2] or word[2:]
        variable = "mem-per-node" if name == "mem" else name
        return os.environ.get(f"SBATCH_{variable.upper().replace('-', '_')}") or value


def array(text: str) -> Array:
    match = re.fullmatch(r"(\d+)-(\d+)(%[1-9]\d*)?", text)
    if not match or int(match[1]) > int(match[2]):
        raise ValueError(f"{text!r} is no plain range. Give an index for each shard, such as 0-7 or 0-7%2")
    return Array(int(match[2]) - int(match[1]) + 1, match[3] or "")


def warning_signal(text: str) -> WarningSignal:
    name, _, lead = text.upper().removeprefix("B:").removeprefix("SIG").partition("@")
    name = {str(getattr(signal, f"SIG{known}").value): known for known in WARNINGS}.get(name, name)
    if name not in WARNINGS or (lead and not lead.isdecimal()):
        raise ValueError(f"{text!r} is not USR1 or USR2 with its seconds, such as USR2@300. TERM only saves")
    return WarningSignal(name, int(lead or LEAD_SECONDS))


def limit_seconds(time: str) -> int | None:
    """sbatch's time formats. None is no limit, or a value that is left to sbatch to refuse."""
    if not (match := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", time)):
        return None
    numbers = [int(number) for number in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(numbers) == 3 else (60, 1)
    return 86400 * int(match[1] or 0) + sum(n * unit for n, unit in zip(numbers, units, strict=False)) or None
