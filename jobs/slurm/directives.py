"""The `#SBATCH` lines of a job."""

import re
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path

from jobs.cli.console import duration
from jobs.slurm.options import limit_seconds
from steering.errors import InputError

PLAIN = ("partition", "account", "time", "nodes", "mem", "gpus_per_node", "gpus", "gres", "ntasks", "ntasks_per_node")
SHORTEST_ROUND_SECONDS = 120  # the warning may come a minute early, and a model must load


def directives(args: Namespace, others: Sequence[str], command: Namespace, folder: Path) -> list[str]:
    """`others` are the options that are passed on. They come last, so they win."""
    _require_time_to_work(args)
    words = [f"--job-name=stylevec-{command.command}"]
    words += [f"--{name.replace('_', '-')}={value}" for name in PLAIN if (value := getattr(args, name))]
    words += _tasks(args, others, command)
    if args.array:
        words.append(f"--array=0-{args.array.shards - 1}{args.array.at_once}")
    words += [
        f"--output={args.output or _log_pattern(folder, is_array=bool(args.array))}",
        "--open-mode=append",
        "--requeue",
        f"--signal=B:{args.signal.name}@{args.signal.lead_seconds}",
    ]
    return list(_lines([*words, *others]))


def _require_time_to_work(args: Namespace) -> None:
    limit, lead = limit_seconds(args.time or ""), args.signal.lead_seconds
    if limit and limit < lead + SHORTEST_ROUND_SECONDS:
        raise InputError(
            f"--time {args.time} leaves no time to work: the job stops to save {duration(lead)} before its limit. "
            f"Give --time {-(-(lead + SHORTEST_ROUND_SECONDS) // 60)} or more, or a later warning with --signal."
        )


def _tasks(args: Namespace, others: Sequence[str], command: Namespace) -> list[str]:
    """A task is a worker. Unless the user has said how many, each GPU gets one."""
    if args.ntasks or args.ntasks_per_node or any(word.startswith(("--ntasks", "--tasks")) for word in others):
        return []
    if command.command == "compare":
        return ["--ntasks=1"]
    if command.workers or command.device_map:
        return [f"--ntasks-per-node={command.workers or 1}"]
    if args.gpus:
        return ["--ntasks-per-gpu=1"]
    gres = [kind for kind in (args.gres or "").split(",") if kind.split(":")[0] == "gpu"]
    counts = [kind.split(":")[-1] for kind in (args.gpus_per_node.split(",") if args.gpus_per_node else gres)]
    return [f"--ntasks-per-node={sum(int(count) if count.isdecimal() else 1 for count in counts) or 1}"]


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
