"""What the process that the tests' workers are forked from imports, so that no worker has to."""

import gc
import os
from importlib import import_module
from importlib.util import find_spec

from tests import brief_recipe

os.environ.setdefault("DS_ACCELERATOR", "cpu")
for name in (
    "jobs.cli",
    "jobs.work.running",
    "jobs.work.refining",
    "jobs.work.comparing",
    "jobs.compare.report",
    "pyarrow.dataset",
    "transformers.models.llama.modeling_llama",
    "tests.tiny",
    "pytest",
    "deepspeed",
):
    if find_spec(name):
        import_module(name)
brief_recipe.use(brief_recipe.BRIEF)
gc.freeze()
