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


def use_of(*words: object) -> DiskUse:
    began = time.perf_counter()
    ended = subprocess.run([sys.executable, "-c", MEASURED, *map(str, words)], capture_output=True, text=True)
    if ended.returncode:
        sys.exit(ended.stderr)
    read, written, peak = json.loads(ended.stdout.splitlines()[-1])
    return DiskUse(read, written, peak, time.perf_counter() - began)


def measure(folder: Path, count: int, at_once: int) -> list[object]:
    write_corpus(folder / "corpus.csv", count)
    run = folder / "run"
    job = ("train", folder / "corpus.csv", "--model", folder / "model", "--layers", "1,2,3", "--device", "cpu")
    same = (*job, "--max-steps", 1, "--max-loss", 1000, "--out", run)
    with ThreadPoolExecutor(at_once) as pool:
        shards = list(pool.map(lambda shard: use_of(*same, "--shard", f"{shard}/{SHARDS}"), range(SHARDS)))
    stored = sum(path.stat().st_size for path in run.rglob("*") if path.is_file())
    (sentences := Run.open(run).sentences).refresh()
    aggregated = max(path.stat().st_mtime for path in run.glob("styles/*/*"))
    tail = aggregated - max(saved for _, saved in sentences.spans.values())
    again, status = use_of(*same), use_of("status", run)
    shutil.rmtree(run / "styles")
    anew = use_of("aggregate", run)
    shutil.rmtree(run)
    return [
        "together" if at_once > 1 else "in turn",
        f"{stored / 1e9:.2f}",
        f"{sum(shard.written for shard in shards) / stored:.2f}",
        f"{tail:.1f}",
        *(f"{use.read / stored:.1%}" for use in (again, status, anew)),
        max(shard.peak_kilobytes for shard in shards) // 1000,
        anew.peak_kilobytes // 1000,
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sentences", type=int, default=64_000, help="of the large runs (default: 64000, or 3.2 GB)")
    count = parser.parse_args().sentences
    os.environ |= {"DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1"}
    with TemporaryDirectory() as name:
        write_model(Path(name, "model"), width=4096, depth=4)
        rows = [measure(Path(name), *case) for case in ((count // 8, 1), (count, 1), (count, SHARDS))]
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
