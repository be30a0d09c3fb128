"""The GPU benchmark, on two CPU devices with a tiny model."""

import os
import re
import subprocess
import sys

import pytest
from support import ROOT, TINY

from benchmarks.gpu import verdicts


@pytest.mark.slow
def test_it_times_each_kind_of_weight_batch_and_mesh_beside_the_peer():
    pytest.importorskip("transformers")
    flags = [f"--model={TINY}", "--tokens=8", "--repeats=1", "--batch_sizes", "1", "2"]
    environment = os.environ | {
        "XLA_FLAGS": "--xla_force_host_platform_device_count=2",
        "CUDA_VISIBLE_DEVICES": "",
        "JAX_PLATFORMS": "cpu",
        "HF_HUB_OFFLINE": "1",
    }
    command = [sys.executable, "-m", "benchmarks.gpu", *flags]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

    peer = dict(re.findall(r"at batch (\d): ([\d.]+) tokens/s", done.stdout))
    rows = re.findall(r"\| (\d) \| (\w+) \| (\d) \| ([\d.]+) \| \d+% \| ([\d.]*) \|", done.stdout)
    on_one = [("1", kind, batch) for kind in ("bfloat16", "int8", "int4") for batch in "12"]
    assert [row[:3] for row in rows] == [*on_one, ("2", "bfloat16", "1")]
    for _, _, batch, rate, ratio in rows[:-1]:
        assert float(ratio) == pytest.approx(float(rate) / float(peer[batch]), rel=0.02, abs=0.01)
    assert len(re.findall("^(Met|MISSED): ", done.stdout, re.M)) == 3


def test_a_missed_target_is_named():
    row = {"devices": 1, "weights": "bfloat16", "batch_size": 1}
    peer, bandwidth = verdicts([row | {"times_peer": 1.2, "bandwidth_share": 0.79}])
    assert peer.startswith("Met") and "1.20 times the peer" in peer
    assert bandwidth.startswith("MISSED") and "0.79 of the bandwidth" in bandwidth
