"""Jobs on real SLURM daemons."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from jobs import api
from tests.jobs.cluster import hub
from tests.jobs.cluster.daemons import LARGEST_ARRAY, ended, logs
from tests.jobs.cluster.runs import assert_same, assert_same_activations
from tests.tiny import CHAT_TEMPLATE, tiny_lm

# `datasets` would also ask two other hosts.
ONLY_THE_HUB = (
    "import sys, datasets.config as config, jobs.cli; "
    "config.USE_PARQUET_EXPORT = config.HF_UPDATE_DOWNLOAD_COUNTS = False; sys.exit(jobs.cli.main())"
)


def test_a_job_on_two_nodes_finishes_in_a_folder_with_an_awkward_name(
    slurm, submit, job, reference, tmp_path, monkeypatch
):
    (home := tmp_path / "my $HOME; 'dir'").mkdir()
    monkeypatch.chdir(home)
    (home / "jobs").mkdir()  # the user's own, which must not shadow ours
    (home / "jobs" / "__init__.py").write_text("raise SystemExit(1)")
    data = shutil.copy(job[0], "a\nb `touch x`.csv")
    run = home / 'run %j #1 "$(touch y)"'
    comment = "a \"b\" \\ 'c' # $d"
    number = submit("--nodes", 2, "--time", 30, "--comment", comment, "--", "train", data, *job[1:], "--out", run.name)

    assert ended(slurm, number, run) == (["COMPLETED"], ["0"]), logs(run)
    assert slurm.field(number, "NodeList") == ["n[1-2]"]
    assert f"Comment={comment} " in slurm.call("scontrol", "show", "job", number) + " "
    assert logs(run).count("(float32, 2 workers)") == 1  # only rank 0 says it
    assert {path.name for path in home.iterdir()} == {"jobs", data, run.name}
    assert {path.name for path in run.glob("slurm/*")} == {"train-1.sbatch", f"{number}.log"}
    assert_same(run, reference)


def test_zero3_ranks_on_two_nodes_find_each_other(slurm, submit, job, run, reference):
    number = submit("--nodes", 2, "--", "activations", *job, "--out", run, "--zero3")
    assert ended(slurm, number, run) == (["COMPLETED"], ["0"]), logs(run)
    assert_same_activations(run, reference)


def test_a_job_from_another_jobs_shell_has_its_own_workers_and_needs_no_network(
    slurm, corpus_csv, run, reference, tmp_path
):
    lm, model, cache = tiny_lm(), tmp_path / "model", tmp_path / "cache"
    lm.model.save_pretrained(model, max_shard_size="1MB")
    lm.tokenizer.save_pretrained(model)
    (model / "chat_template.jinja").unlink()
    (model / "chat_template.json").write_text(json.dumps({"chat_template": CHAT_TEMPLATE}))
    (data := tmp_path / "data").mkdir()
    shutil.copy(corpus_csv, data / "train.csv")
    (model / "pytorch_model.bin").write_text("a second copy, which is not needed")
    shell = ["srun", "--pty", "--ntasks=1", "--cpus-per-task=2", "--mem-per-cpu=100", "env", "RANK=0", "WORLD_SIZE=1"]
    job = ["train", "hf:owner/moods", "--model", "owner/tiny", "--hold-out", "0", "--device", "cpu", "--out", run]
    submitting = ["submit", "--hold", "--nodes", "2", "--export=NONE", "--setup", "export GLOO_SOCKET_IFNAME=lo"]
    words = [*shell, sys.executable, "-c", ONLY_THE_HUB, *submitting, "--", *job]
    terminal, inside = os.openpty()
    with hub.serving({"owner/tiny": model, "datasets/owner/moods": data}) as address:
        env = {**os.environ, "HF_ENDPOINT": address, "HF_HOME": cache, "HF_HUB_CACHE": cache, "HF_HUB_OFFLINE": "0"}
        env["HF_HUB_DISABLE_PROGRESS_BARS"] = env["HF_DATASETS_DISABLE_PROGRESS_BARS"] = (
            "1"  # nothing reads the terminal meanwhile
        )
        subprocess.run(words, stdin=inside, stdout=inside, stderr=inside, env=env, check=True)
    [number] = re.findall(r"Submitted batch job (\d+)", os.read(terminal, 1 << 16).decode())
    for descriptor in (terminal, inside):
        os.close(descriptor)
    assert not list(cache.rglob("*.bin")) and list(cache.rglob("snapshots/*/chat_template.json"))
    assert "export HF_HUB_OFFLINE=1" in (run / "slurm" / "train-1.sbatch").read_text()

    slurm.call("scontrol", "release", number)  # the hub has gone by now

    assert ended(slurm, number, run) == (["COMPLETED"], ["0"]), logs(run)
    assert logs(run).count("(float32, 2 workers)") == logs(run).count("Training ") == 1
    assert hub.COMMIT in (run / "run.json").read_text()
    assert_same(run, reference)


def test_a_grid_of_four_runs_is_one_array(slurm, submit, job, run, tmp_path):
    (tmp_path / "grid.toml").write_text("limit = 8\n[grid]\nseed = [0, 1]\nlayers = [[1], [1, 2]]")
    number = submit("--", "train", *job, "--config", tmp_path / "grid.toml", "--out", run)

    assert ended(slurm, number, run)[0] == ["COMPLETED"] * LARGEST_ARRAY, logs(run)  # so one task does two
    assert logs(run).count("Trained 8 of 8") == 4
    table = api.results(run)
    assert set(zip(table.seed, table.layers, table.status, strict=True)) == {
        (seed, layers, "finished") for seed in (0, 1) for layers in ("1", "1,2")
    }


def test_a_setup_line_that_fails_ends_the_job(slurm, submit, job, run):
    number = submit("--setup", "no_such_module load", "--", "train", *job, "--out", run)
    assert ended(slurm, number, run) == (["FAILED"], ["0"])
    assert not (run / "run.json").exists()


@pytest.mark.parametrize(
    "gpus",
    [
        ["--gpus-per-node", 2],
        ["--gres", "gpu:2"],
        ["--gpus", 4],
        ["--gpus", 4, "--gpus-per-task", 1],
        ["--gpus-per-node=2", "--gpus-per-task=1"],
    ],
)
def test_each_gpu_gets_a_task(gpus, slurm, submit, job, run):
    count_tasks = "srun printenv SLURM_STEP_NUM_TASKS; exit"
    number = submit("--nodes", 2, *gpus, "--setup", count_tasks, "--", "train", *job, "--out", run)
    assert ended(slurm, number, run) == (["COMPLETED"], ["0"]), logs(run)
    assert re.findall(r"^\d+$", logs(run), re.MULTILINE) == ["4"] * 4
    assert slurm.field(number, "TRES")[0].startswith("cpu=4,mem=14400M")  # the nodes' share, which is under the default


@pytest.mark.parametrize(
    ("option", "complaint"), [("--partition=none", "invalid partition"), ("--colour=red", "unrecognized option")]
)
def test_what_sbatch_refuses_shows_at_once_and_leaves_nothing(option, complaint, slurm, stylevec, job, run):
    assert complaint in stylevec("submit", option, "--", "train", *job, "--out", run, status=2).err
    assert not run.exists()
    assert not slurm.queue()
