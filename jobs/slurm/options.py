"""The options of sbatch that stylevec must understand. Any other is passed on unread."""

import math
import os
import re
import signal
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from jobs.settings import CompareSettings, JobSettings
from steering.errors import InputError
from steering.progress import duration

Submittable = JobSettings | CompareSettings

WARNING_SIGNALS = ("USR1", "USR2")
LEAD_SECONDS = 120
SHORTEST_ROUND_SECONDS = 120  # the warning may come a minute early, and a model must load


class Array(NamedTuple):
    shards: int
    at_once: str  # sbatch's `%N`, or nothing


class WarningSignal(NamedTuple):
    name: str
    lead_seconds: int


DEFAULT_WARNING = WarningSignal(WARNING_SIGNALS[0], LEAD_SECONDS)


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
        limit = limit_seconds(self.time or "")
        lead = self.signal.lead_seconds
        shortest_limit = lead + SHORTEST_ROUND_SECONDS
        if limit and limit < shortest_limit:
            raise InputError(
                f"--time {self.time} leaves no time to work: the job stops to save {duration(lead)} before its limit. "
                f"Give --time {math.ceil(shortest_limit / 60)} or more, or a later warning with --signal."
            )

    def option(self, name: str) -> str | None:
        """Return the value of any of sbatch's options. As in sbatch, an SBATCH_ variable wins over the script."""
        value = getattr(self, name.replace("-", "_"), None)
        has_short_form = name == "cpus-per-task"
        for word, following in pairwise([*self.passed_on, ""]):
            if word == f"--{name}" or (has_short_form and word == "-c"):
                value = following
            elif word.startswith(f"--{name}="):
                value = word.partition("=")[2]
            elif has_short_form and re.fullmatch(r"-c\d+", word):
                value = word.removeprefix("-c")
        variable = "MEM_PER_NODE" if name == "mem" else name.upper().replace("-", "_")
        return os.environ.get(f"SBATCH_{variable}") or value


def array(text: str) -> Array:
    match = re.fullmatch(r"(\d+)-(\d+)(%[1-9]\d*)?", text)
    if not match or int(match[1]) > int(match[2]):
        raise ValueError(f"{text!r} is no plain range. Give an index for each shard, such as 0-7 or 0-7%2")
    first, last, at_once = match.groups(default="")
    return Array(int(last) - int(first) + 1, at_once)


def warning_signal(text: str) -> WarningSignal:
    name, _, lead = text.upper().removeprefix("B:").removeprefix("SIG").partition("@")
    names_by_number = {str(getattr(signal, f"SIG{known}").value): known for known in WARNING_SIGNALS}
    name = names_by_number.get(name, name)
    if name not in WARNING_SIGNALS or (lead and not lead.isdecimal()):
        raise ValueError(f"{text!r} is not USR1 or USR2 with its seconds, such as USR2@300. TERM only saves")
    return WarningSignal(name, int(lead or LEAD_SECONDS))


def limit_seconds(time: str) -> int | None:
    """Parse a time in any of sbatch's formats. Return None for no limit, or for a value that sbatch is to refuse."""
    match = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", time)
    if not match:
        return None
    days, clock = match.groups()
    numbers = [int(number) for number in clock.split(":")]
    starts_with_hours = days or len(numbers) == 3
    units = (3600, 60, 1) if starts_with_hours else (60, 1)
    seconds = 86400 * int(days or 0) + sum(number * unit for number, unit in zip(numbers, units, strict=False))
    return seconds or None
