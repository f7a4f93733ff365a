"""Slows each step while the file $BRAKE exists, so that a test can meet a tiny run halfway on any machine.

The file may hold a step's seconds. Python imports this at start-up when its folder is on PYTHONPATH.
"""

import os
import time
from pathlib import Path

from jobs.work.saving import Progress

advance = Progress.advance


def delay():
    try:
        return float(Path(os.environ["BRAKE"]).read_text() or 0.2)
    except FileNotFoundError:
        return 0


def braked(*args):
    advance(*args)
    began, seconds = time.monotonic(), delay()
    if seconds > 1:
        print(f"braking for {seconds:g} s", flush=True)
    while time.monotonic() - began < min(seconds, delay()):
        time.sleep(0.05)


Progress.advance = braked


def then_wait(function, stage):
    """After each call, wait while a file named after the stage is beside $BRAKE."""

    def waiting(*args):
        function(*args)
        file = Path(os.environ["BRAKE"]).with_name(stage)
        if file.exists():
            print(f"braking in {stage}", flush=True)
        while file.exists():
            time.sleep(0.05)

    return waiting


if "BRAKE_LATER_STAGES" in os.environ and "SLURM_STEP_ID" in os.environ:
    from jobs.compare.cache import ComparisonCache
    from jobs.work import refining
    from tests import brief_recipe

    brief_recipe.use(brief_recipe.BRIEF)
    refining.save_refining = then_wait(refining.save_refining, "refining")
    ComparisonCache.save = then_wait(ComparisonCache.save, "comparing")
