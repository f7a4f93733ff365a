import os
import shutil
import subprocess
import sys

import pyarrow.parquet as pq
import pytest

from benchmarks.scale import write_corpus, write_model

# VmHWM, because a child's ru_maxrss starts from the size of this process.
MEASURED = "import jobs.cli; assert not jobs.cli.main(); print(open('/proc/self/status').read().split('VmHWM:')[1])"


@pytest.mark.skipif(sys.platform != "linux", reason="the peak is read from /proc")
def test_forty_times_the_sentences_take_about_the_same_memory(tmp_path):
    write_model(tmp_path / "model", width=512)  # 160 MB of vectors, which would show if they were held
    peaks = []
    for count in (1_000, 40_000):
        write_corpus(tmp_path / "corpus.csv", count)
        words = ["activations", "corpus.csv", "--model", "model", "--device", "cpu", "--out", str(count)]
        words += ["--hold-out", "0"]
        env = {**os.environ, "OMP_NUM_THREADS": "1"}
        output = subprocess.check_output([sys.executable, "-c", MEASURED, *words], cwd=tmp_path, env=env, text=True)
        peaks.append(int(output.split(" kB")[0].split()[-1]))
        assert sum(pq.read_metadata(path).num_rows for path in tmp_path.glob(f"{count}/activations/*")) == count
        shutil.rmtree(tmp_path / str(count))
    assert peaks[1] <= 1.2 * peaks[0]
