"""Write CSV for a folder of runs: a row for each run, method and class.

Each setting that differs among the runs gets a column.
"""

import sys
from argparse import ArgumentParser, Namespace

from jobs import api
from jobs.report.spreadsheet import as_csv


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("folder", metavar="FOLDER", help="a grid's --out, or any folder with runs in it")


def run(args: Namespace) -> None:
    table = api.results(args.folder)
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")  # in every locale
    cells = table.astype(object).where(table.notna(), None).to_numpy().tolist()
    sys.stdout.write(as_csv([table.columns, *cells], line_end="\n"))
