"""What `load` refuses as too large: sizes past their limits, and models past the memory left."""

import jax.numpy as jnp
import pytest
from support import TINY

import jaxllama
from jaxllama import ops
from jaxllama.checkpoint import read_config
from jaxllama.checkpoint.presets import PRESETS
from jaxllama.distributed.mesh import make_mesh, parse_mesh
from jaxllama.loading import prepare
from jaxllama.ops import memory
from jaxllama.planner.memory import DraftModel, Workload
from jaxllama.planner.mesh_search import Hardware, choose_mesh

GB = 10**9


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"max_seq_len": 2**24 + 1}, "max_seq_len is over its limit of 16,777,216"),
        ({"max_batch_size": 2**16 + 1}, "max_batch_size is over its limit of 65,536"),
        ({"cache_tokens": 2**30 + 1}, "cache_tokens is over its limit of 1,073,741,824"),
        ({"max_seq_len": 2**20, "max_batch_size": 2**13}, "max_batch_size x max_seq_len is over"),
    ],
)
def test_a_size_past_its_limit_is_refused_before_any_file_is_read(sizes, message, tmp_path):
    with pytest.raises(jaxllama.Error, match=message):
        jaxllama.load(tmp_path / "absent", **sizes)


@pytest.mark.filterwarnings("ignore:max_seq_len")
def test_a_context_of_millions_is_within_the_limit():
    assert prepare(TINY, mesh="tensor=1", max_seq_len=2**24).input_processor.max_seq_len == 2**24


def version_1(folder, limit, usage, cached):
    return {
        f"sys/fs/cgroup/memory/{folder}/memory.limit_in_bytes": limit,
        f"sys/fs/cgroup/memory/{folder}/memory.usage_in_bytes": usage,
        f"sys/fs/cgroup/memory/{folder}/memory.stat": f"rss 1\ntotal_inactive_file {cached}",
    }


def version_2(folder, limit, usage, cached):
    return {
        f"sys/fs/cgroup/{folder}/memory.max": limit,
        f"sys/fs/cgroup/{folder}/memory.current": usage,
        f"sys/fs/cgroup/{folder}/memory.stat": f"active_file {cached}\ninactive_file 1\nshmem 9",
    }


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        pytest.param("0::/", version_2(".", 100, 60, 19), [60], id="a container"),
        pytest.param(
            "0::/job/step",
            version_2("job/step", "max", 5, 0) | version_2("job", 100, 31, 0),
            [70],
            id="a batch job's step",
        ),
        pytest.param("0::/", version_2(".", 100, 150, 0), [0], id="over the limit"),
        pytest.param(
            "5:cpu:/other\n4:memory:/docker/id\n0::/",
            version_1(".", 100, 60, 20) | version_1("other", 1, 0, 0),
            [60],
            id="version 1, with the host's path",
        ),
        pytest.param(
            "4:hugetlb,memory:/a:b", version_1("a:b", 50, 10, 0), [40], id="version 1, nested"
        ),
        pytest.param("0::/user", version_2("user", "max", 5, 0), [], id="no limit"),
        pytest.param(None, {}, [], id="not Linux"),
    ],
)
def test_the_room_under_a_control_groups_limit(groups, files, expected, tmp_path):
    for name, content in (files | ({"proc/self/cgroup": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert list(memory.bytes_under_limits(tmp_path)) == expected


def test_a_containers_limit_decides_whether_a_model_fits(monkeypatch):
    monkeypatch.setattr(memory, "bytes_under_limits", lambda: [2**63, 200_000])
    assert ops.free_bytes(make_mesh("tensor=2")) == 100_000
    with pytest.raises(jaxllama.Error, match=r"does not fit .* has 200\.0 kB"):
        prepare(TINY, mesh="tensor=1")


def test_a_draft_models_weights_and_cache_count(monkeypatch):
    # In bfloat16, 13B has 26.0 GB of weights and 7B has 13.5. A token takes 0.82 and 0.52 MB.
    monkeypatch.setattr(ops, "free_bytes", lambda _: 36 * GB)
    settings = {"mesh": "tensor=1", "dtype": "bfloat16", "random_weights": True}
    prepare("13B", **settings, cache_tokens=1024)
    message = r"with its draft does not fit.*39\.5 GB of weights, 1\.4 GB of cache.*draft=lookup"
    with pytest.raises(jaxllama.Error, match=message):
        prepare("13B", **settings, cache_tokens=1024, draft="7B")
    prepare("13B", **settings, cache_tokens=1024, draft="7B", quantize="int8")


def test_the_default_mesh_has_no_more_stages_than_the_draft_has_layers():
    alone = Workload(PRESETS["65B"], {}, jnp.dtype("bfloat16"), 16)
    both = Workload(alone.config, {}, alone.dtype, 16, draft=DraftModel(read_config(TINY), {}))
    hardware = Hardware(60 * GB, devices_per_host=1)
    assert choose_mesh(alone, 4, hardware) == parse_mesh("stage=4")
    assert choose_mesh(both, 4, hardware) == parse_mesh("stage=2,tensor=2")
