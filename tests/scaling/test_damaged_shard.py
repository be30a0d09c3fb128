"""A process checks only the part of a model that it reads, and tells the others."""

import pytest
from support import TINY
from test_several_processes import finish, two_processes

from convert import convert


@pytest.mark.slow
def test_damage_that_one_process_reads_stops_both(tmp_path):
    own = [convert(TINY, tmp_path / name) for name in ("sound", "damaged")]
    path = own[1] / "weights/0000/blocks.1.mlp.down.weight/0.0"
    path.write_bytes(path.read_bytes()[:-1] + b"\1")
    flags = [[f"--model={folder}"] for folder in own]
    with two_processes(tmp_path, "--prompt=A", "--mesh=stage=2,tensor=2", own=flags) as processes:
        for status, out, errors in finish(processes):
            assert (status, out) == (1, "")
            assert f"{path} is damaged" in errors
