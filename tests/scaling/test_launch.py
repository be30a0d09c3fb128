"""What a process makes of its flags, and of the variables that Slurm and Open MPI give it."""

import os
import re
import socket
import subprocess
import sys
import types

import jax
import pytest
from support import users_environment

import jaxllama
from jaxllama.checkpoint.presets import PRESETS
from jaxllama.distributed import hosts, launch, mesh
from jaxllama.planner import mesh_search
from jaxllama.planner.memory import Workload

EIGHT = "0,1,2,3,4,5,6,7"
SLURM = {"SLURM_STEP_NUM_TASKS": "16", "SLURM_PROCID": "3"}


@pytest.fixture
def started(monkeypatch):
    """The calls of `jax.distributed.initialize` and `launch._share_gpus`, which do nothing."""
    calls = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda *a, **k: calls.append((a, k)))
    monkeypatch.setattr(launch, "_share_gpus", lambda: calls.append("share"))
    return calls


def export(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def shares(monkeypatch, tmp_path):
    """What JAX is told in each process, given its host, the GPUs it may open and those listed."""
    for name in [*range(8), "ctl", "-uvm"]:
        (tmp_path / f"nvidia{name}").touch()
    monkeypatch.setattr(launch, "_DEVICE_FILES", tmp_path)

    def take(process, task, gather):
        (host, allowed, listed), told = task, {}
        with monkeypatch.context() as patch:
            patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
            export(patch, {} if listed is None else {"CUDA_VISIBLE_DEVICES": listed})
            patch.setattr(socket, "gethostname", lambda: host)
            patch.setattr(os, "access", lambda path, _: path.name[-1] in allowed)
            patch.setattr(hosts, "index", lambda: process)
            patch.setattr(hosts, "gather", gather)
            patch.setattr(jax.config, "update", told.__setitem__)
            launch._share_gpus()
        return told.get("jax_cuda_visible_devices")

    def run(tasks):
        views = []
        for task in tasks:
            take(0, task, lambda view: views.append(view) or [view])
        return [take(process, task, lambda _: views) for process, task in enumerate(tasks)]

    return run


@pytest.mark.parametrize(
    ("tasks", "expected"),
    [
        pytest.param([("a", EIGHT, EIGHT)] * 8, list("01234567"), id="a task for each GPU"),
        pytest.param([("a", EIGHT, None), ("b", EIGHT, None)], [EIGHT] * 2, id="for each host"),
        pytest.param([("a", EIGHT, "4"), ("a", EIGHT, "GPU-89f")], ["0", "0"], id="bound"),
        pytest.param([("a", "4", "0"), ("a", "5", "0")], ["0", "0"], id="in control groups"),
        pytest.param([("a", "01", None), ("a", "23", None)], ["0,1"] * 2, id="bound to two"),
        pytest.param(
            [("a", EIGHT, "0,1"), ("a", EIGHT, "2,3")] * 2, list("0011"), id="bound by socket"
        ),
        pytest.param(
            [(host, "0123", None) for host in "aba"], ["0,1", "0,1,2,3", "2,3"], id="cyclic"
        ),
        pytest.param([("a", "", None), ("a", EIGHT, "")], [None, None], id="no GPU"),
    ],
)
def test_processes_divide_the_gpus_that_they_both_see(shares, tasks, expected):
    assert shares(tasks) == expected


def test_jaxs_own_variable_is_left_to_decide(monkeypatch, shares):
    monkeypatch.setenv("JAX_LOCAL_DEVICE_IDS", "2")
    assert shares([("a", EIGHT, None)] * 2) == [None, None]


def test_too_few_gpus_are_refused_unless_the_run_is_on_cpus(monkeypatch, shares):
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    shares([("a", "01", None)] * 3)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    with pytest.raises(jaxllama.Error, match="3 processes on a see the same 2 GPU"):
        shares([("a", "01", None)] * 3)


@pytest.mark.parametrize(("flags", "expected"), [((), (None, 16, 3)), (("a:1", 2, 1),) * 2])
def test_the_gpus_are_divided_with_flags_or_without(monkeypatch, started, flags, expected):
    export(monkeypatch, SLURM)
    jaxllama.join_processes(*flags)
    assert (started[0][0], started[1]) == (expected, "share")


def test_a_mesh_takes_one_host_after_another(monkeypatch):
    cyclic = [types.SimpleNamespace(id=i, process_index=0, slice_index=i % 2) for i in range(4)]
    monkeypatch.setattr(jax, "devices", lambda: cyclic)
    monkeypatch.setattr(mesh, "Mesh", type("Mesh", (), {"__new__": lambda _, grid, *a, **k: grid}))
    grid = mesh.make_mesh("data=2,tensor=2")
    assert [[device.id for device in replica.flat] for replica in grid] == [[0, 2], [1, 3]]


def test_one_process_can_run_alone_in_an_allocation(monkeypatch, started):
    export(monkeypatch, SLURM)
    jaxllama.join_processes(num_processes=1)
    assert not started


def test_open_mpi_5_on_several_hosts_needs_an_address(monkeypatch, started):
    world = {"SIZE": "16", "RANK": "9", "LOCAL_SIZE": "8", "LOCAL_RANK": "1"}
    export(monkeypatch, SLURM | {f"OMPI_COMM_WORLD_{k}": v for k, v in world.items()})
    with pytest.raises(jaxllama.Error, match=r"Open MPI 5 .* --coordinator_address"):
        jaxllama.join_processes()
    jaxllama.join_processes("node1:7777")
    assert started[0][0] == ("node1:7777", 16, 9)


@pytest.mark.parametrize(
    ("names", "expected"), [("a" * 8, "tensor=8"), ("a" * 8 + "b" * 8, "data=2,tensor=8")]
)
def test_a_process_for_each_gpu_still_spans_a_host_with_tensor(monkeypatch, names, expected):
    monkeypatch.setattr(hosts, "gather", lambda _: [(name, 1) for name in names])
    workload = Workload(PRESETS["llama3-70b"], {}, jax.numpy.dtype("bfloat16"), 8192)
    hardware = mesh_search.Hardware(60 * 10**9, hosts.devices_per_host(1))
    assert (
        mesh_search.format_mesh(mesh_search.choose_mesh(workload, len(names), hardware)) == expected
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (("127.0.0.1:1", None, 0), "together"),
        (("127.0.0.1", 2, 0), "port"),
        (("127.0.0.1:1", 2, 2), "less than --num_processes=2"),
    ],
)
def test_bad_flags_are_refused_before_any_connection(settings, message):
    with pytest.raises(jaxllama.Error, match=message):
        jaxllama.join_processes(*settings)


@pytest.mark.slow
def test_too_few_cpu_devices_are_refused_with_the_way_to_get_more():
    with pytest.raises(jaxllama.Error, match="needs 9 devices, but JAX sees 8") as refusal:
        mesh.make_mesh("tensor=9")
    name, value = re.search(r"set (\w+)=(\d+)", str(refusal.value)).groups()
    code = "from jaxllama.distributed.mesh import make_mesh; print(make_mesh('tensor=9').size)"
    environment = users_environment() | {name: value}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment) == b"9\n"
