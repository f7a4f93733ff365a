"""The `#SBATCH` lines of a job."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from jobs.slurm.options import SlurmSettings, Submittable
from jobs.slurm.resources import resources
from steering.errors import InputError

PLAIN = ("partition", "account", "time", "nodes", "mem", "gpus_per_node", "gpus", "gres", "ntasks", "ntasks_per_node")


def directives(slurm: SlurmSettings, settings: Submittable, folder: Path) -> list[str]:
    """The options that are passed on come last, so they win."""
    words = [f"--job-name=stylevec-{settings.command}"]
    words += [f"--{name.replace('_', '-')}={value}" for name in PLAIN if (value := getattr(slurm, name))]
    words += resources(slurm, settings)
    if slurm.array:
        words.append(f"--array=0-{slurm.array.shards - 1}{slurm.array.at_once}")
    words += [
        f"--output={slurm.output or _log_pattern(folder, is_array=bool(slurm.array))}",
        "--open-mode=append",
        "--requeue",
        f"--signal=B:{slurm.signal.name}@{slurm.signal.lead_seconds}",
    ]
    return list(_lines([*words, *slurm.passed_on]))


def _log_pattern(folder: Path, *, is_array: bool) -> str:
    if "\\" in str(folder) or not str(folder).isprintable():
        raise InputError(
            f"SLURM cannot write a log in {str(folder)!r}, for its backslash or control character. "
            "Rename the folder, or name another log with --output."
        )
    return f"{str(folder).replace('%', '%%')}/{'%A_%a' if is_array else '%j'}.log"


def _lines(words: Sequence[str]) -> Iterator[str]:
    """An option a line, with the values that follow it."""
    line: list[str] = []
    for word in words:
        if word.startswith("-") and line:
            yield " ".join(line)
            line = []
        line.append(_quoted(word))
    yield " ".join(line)


def _quoted(word: str) -> str:
    """sbatch is no shell: it expands nothing, a backslash escapes in any quotes, and nothing can hold a line break."""
    if "\n" in word or "\r" in word:
        raise InputError(f"An #SBATCH line cannot hold the line break in {word!r}. Leave it out.")
    if re.fullmatch(r"[\w@%+=:,./-]+", word):
        return word
    match = re.match(r"--[\w-]+=", word)
    name = match[0] if match else ""
    return name + '"' + re.sub(r'["\\]', r"\\\g<0>", word.removeprefix(name)) + '"'
