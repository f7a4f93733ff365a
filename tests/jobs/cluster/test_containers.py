"""`submit --apptainer`, with real Apptainer and real SLURM."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import jobs
from jobs.slurm.container import mounts
from tests.jobs.cluster.daemons import ended, logs
from tests.jobs.cluster.runs import assert_same, ids, states
from tests.jobs.cluster.test_requeueing import wait_until_saved
from tests.jobs.processes import BRAKE, wait_for

ROOT = Path(jobs.__file__).parents[1]
COMMAND = f"""#!/bin/sh
trap : TERM
{sys.executable} -P -m jobs "$@"
status=$?
[ $status = 75 ] && cat /opt/last-words
exit $status
"""


@pytest.fixture
def image(tmp_path, monkeypatch):
    """An empty image that borrows this machine's Python. It sees neither the home folder nor /tmp."""
    if not shutil.which("apptainer"):
        pytest.skip("apptainer is not on the PATH")
    for name in ("etc", "opt/bin", "tmp", "var/tmp"):
        (tmp_path / "root" / name).mkdir(parents=True)
    (command := tmp_path / "root/opt/bin/stylevec").write_text(COMMAND)
    (tmp_path / "root/opt/last-words").write_text("The image is still mounted.\n")
    command.chmod(0o755)
    subprocess.run(["apptainer", "--silent", "build", tmp_path / "stylevec.sif", tmp_path / "root"], check=True)
    borrowed = filter(os.path.exists, ["/usr", "/bin", "/lib", "/lib64", sys.prefix, sys.base_prefix, ROOT])
    settings = {"BIND": ",".join(map(str, borrowed)), "CONTAIN": "1", "USERNS": "1"}
    for name, value in settings.items():
        monkeypatch.setenv(f"APPTAINER_{name}", value)
    monkeypatch.setenv("APPTAINERENV_PREPEND_PATH", "/opt/bin")
    if subprocess.run(["apptainer", "--silent", "exec", tmp_path / "stylevec.sif", "true"]).returncode:
        pytest.skip("this machine lets no container start")
    return tmp_path / "stylevec.sif"


@pytest.mark.parametrize(
    "stop", [["scancel", "--batch", "--signal=USR1"], ["scontrol", "requeue"]], ids=["warning", "TERM"]
)
def test_workers_in_an_image_see_their_files_and_save_when_they_are_stopped(
    stop, image, slurm, submit, job, reference, tmp_path, monkeypatch
):
    run, (data, *flags) = tmp_path / "run", job
    (folder := tmp_path / "work, at 10:30").mkdir()
    (brake := folder / "brake").touch()
    monkeypatch.chdir(folder)
    (folder / "data.csv").symlink_to(data)
    setup = ["--setup", f"export PYTHONPATH={BRAKE}:{ROOT} BRAKE='{brake}'"]
    command = ["train", "data.csv", *flags, "--out", run, "--batch-tokens", 48]
    number = submit("--apptainer", image, "--nodes", 2, *setup, "--", *command)
    wait_for(lambda: len(states(run)) == 2 and ids(run), lambda: logs(run))
    slurm.call(*stop, number)
    wait_until_saved(run, workers=2)
    brake.unlink()

    assert ended(slurm, number, run) == (["COMPLETED"], ["1"]), logs(run)
    assert "requeue" in stop or logs(run).count("The image is still mounted.") == 2
    assert_same(run, reference)


def test_the_script_asks_for_the_driver_only_with_gpus_and_needs_its_image(stylevec, job, run, tmp_path):
    (image := tmp_path / "my image.sif").touch()

    def script(*options, status=0):
        return stylevec("submit", "--dry-run", *options, "--", "train", *job, "--out", run, status=status)

    assert " --nv" in script("--apptainer", image, "--gpus", 1).out
    assert "--nv" not in (text := script("--apptainer", image).out) and sys.executable not in text
    assert "There is no image" in script("--apptainer", tmp_path / "other.sif", status=2).err


def test_each_place_that_a_chain_of_links_passes_is_bound(tmp_path):
    for name in ("project", "lustre/me/data"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "scratch").symlink_to("lustre")
    (tmp_path / "project/data").symlink_to(tmp_path / "scratch/me/data")
    bound = [own.rpartition("=")[2] for own in mounts([], [tmp_path / "project"])]
    assert bound == [str(tmp_path / name) for name in ("lustre/me/data", "project", "scratch/me/data")]
