"""What a run with a 7B model's vectors, 3 x 4096, costs its file system. Linux only.

The model is a thin random one of that width. Bytes are all that the commands read and write, Python's imports included.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from benchmarks.scale import write_corpus, write_model
from jobs.cli.console import table
from jobs.run.folder import Run

SHARDS = 8
MEASURED = """
import json, sys, jobs.cli
status = jobs.cli.main(sys.argv[1:])
facts = dict(line.split(":", 1) for name in ("io", "status") for line in open(f"/proc/self/{name}"))
print(json.dumps([int(facts[name].split()[0]) for name in ("rchar", "wchar", "VmHWM")]))
sys.exit(status)
"""


class DiskUse(NamedTuple):
    read: int
    written: int
    peak_kilobytes: int
    seconds: float


def disk_use_of(*words: object) -> DiskUse:
    began = time.perf_counter()
    ended = subprocess.run([sys.executable, "-c", MEASURED, *map(str, words)], capture_output=True, text=True)
    if ended.returncode:
        sys.exit(ended.stderr)
    read, written, peak = json.loads(ended.stdout.splitlines()[-1])
    return DiskUse(read, written, peak, time.perf_counter() - began)


def measure(folder: Path, count: int, at_once: int) -> list[object]:
    """Train `count` sentences in shards, `at_once` of them at a time, and return a row of the table."""
    write_corpus(folder / "corpus.csv", count)
    run = folder / "run"
    job = ("train", folder / "corpus.csv", "--model", folder / "model", "--layers", "1,2,3", "--device", "cpu")
    train_command = (*job, "--max-steps", 1, "--max-loss", 1000, "--out", run)

    def train_shard(shard: int) -> DiskUse:
        return disk_use_of(*train_command, "--shard", f"{shard}/{SHARDS}")

    with ThreadPoolExecutor(at_once) as pool:
        shards = list(pool.map(train_shard, range(SHARDS)))
    stored_bytes = sum(path.stat().st_size for path in run.rglob("*") if path.is_file())

    # The tail is the time from the last saved sentence to the last style vector.
    sentences = Run.open(run).sentences
    sentences.refresh()
    aggregated_at = max(path.stat().st_mtime for path in run.glob("styles/*/*"))
    last_saved_at = max(saved_at for _, saved_at in sentences.spans.values())
    tail_seconds = aggregated_at - last_saved_at

    train_again = disk_use_of(*train_command)
    status = disk_use_of("status", run)
    shutil.rmtree(run / "styles")
    aggregate = disk_use_of("aggregate", run)
    shutil.rmtree(run)
    return [
        "together" if at_once > 1 else "in turn",
        f"{stored_bytes / 1e9:.2f}",
        f"{sum(shard.written for shard in shards) / stored_bytes:.2f}",
        f"{tail_seconds:.1f}",
        *(f"{use.read / stored_bytes:.1%}" for use in (train_again, status, aggregate)),
        max(shard.peak_kilobytes for shard in shards) // 1000,
        aggregate.peak_kilobytes // 1000,
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sentences", type=int, default=64_000, help="of the large runs (default: 64000, or 3.2 GB)")
    count = parser.parse_args().sentences
    os.environ |= {"DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1"}
    with TemporaryDirectory() as name:
        write_model(Path(name, "model"), width=4096, depth=4)
        rows = [
            measure(Path(name), count // 8, at_once=1),
            measure(Path(name), count, at_once=1),
            measure(Path(name), count, at_once=SHARDS),
        ]
    header = (
        "shards",
        "GB",
        "written",
        "tail s",
        "again reads",
        "status reads",
        "aggregate reads",
        "worker MB",
        "aggregate MB",
    )
    print(table([header, *rows]))


if __name__ == "__main__":
    main()
