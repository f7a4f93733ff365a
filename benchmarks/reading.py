"""Time and peak memory of `stylevec data` on a corpus of the full Yelp's size, and on a tenth of that."""

import argparse
import csv
import json
import os
import random
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

SIZES = (55_000, 550_000)
HEADER = ("text", "label")
WORDS = ["the", "food", "was", "really", "good,", "never", "again", "café", '"fresh"', "service", "slow", "and", "we"]

Rows = Iterator[tuple[str, str]]


def invent(count: int) -> Rows:
    """Yield distinct sentences of about 55 characters. Most need quotes in a CSV file, which is the slower path."""
    rng = random.Random(0)
    for number in range(count):
        words = rng.choices(WORDS, k=rng.randint(3, 15))
        label = rng.choice(("positive", "negative"))
        yield f"{' '.join(words)} {number}.", label


def write_csv(path: Path, rows: Rows) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([HEADER, *rows])


def write_jsonl(path: Path, rows: Rows) -> None:
    path.write_text("".join(json.dumps({"text": text, "label": label}) + "\n" for text, label in rows))


def write_parquet(path: Path, rows: Rows) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    pq.write_table(pa.table(list(zip(*rows, strict=True)), names=HEADER), path)


def write_xlsx(path: Path, rows: Rows) -> None:
    import openpyxl

    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet()
    for row in (HEADER, *rows):
        sheet.append(row)
    book.save(path)


WRITERS: dict[str, Callable[[Path, Rows], None]] = {
    "csv": write_csv,
    "jsonl": write_jsonl,
    "parquet": write_parquet,
    "xlsx": write_xlsx,
}


def write(path: Path, kind: str, count: int) -> None:
    WRITERS[kind](path, invent(count))


def measure(path: Path, count: int) -> tuple[float, float]:
    """Return the seconds and peak megabytes of the whole command: start-up, reading, sample order and summary."""
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, "-m", "jobs", "data", path], stdout=subprocess.PIPE, text=True) as process:
        _, _, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        summary = process.communicate()[0]
    if f"\n{count:,} rows in 2 classes" not in summary:
        sys.exit(f"{path.name} was not read in full:\n{summary}")
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return seconds, usage.ru_maxrss * bytes_per_unit / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", choices=list(WRITERS), default=list(WRITERS))
    kinds = parser.parse_args().formats
    print(f"{'format':8} {'rows':>8} {'seconds':>8} {'peak MB':>8}")
    # A child's peak memory starts from its parent's, so the files are written in another process.
    with TemporaryDirectory() as folder, ProcessPoolExecutor(1) as writer:
        for kind in kinds:
            for count in SIZES:
                path = Path(folder, f"rows.{kind}")
                writer.submit(write, path, kind, count).result()
                seconds, megabytes = measure(path, count)
                print(f"{kind:8} {count:8,} {seconds:8.1f} {megabytes:8.0f}", flush=True)


if __name__ == "__main__":
    main()
