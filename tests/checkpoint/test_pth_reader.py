import contextlib
import io
import pickle
import random
import time
import tracemalloc
import zipfile

import numpy as np
import pytest
from checkpoint_files import literal, pickled_tensor, write_archive
from support import REFERENCE, TINY, slow

import jaxllama
from jaxllama.checkpoint.readers.pth import read_pth

FLOATS = np.arange(12, dtype=np.float32)


def one_tensor(offset=0, shape=(3, 4), strides=(4, 1)):
    return b"}" + literal("w") + pickled_tensor("0", "float32", offset, shape, strides) + b"s"


def legacy_file():
    pickles = [0x1950A86A20F9469CFC6C, 1001, {"little_endian": True}]
    header = b"".join(pickle.dumps(value, 2) for value in pickles)
    storage = (12).to_bytes(8, "little") + FLOATS.tobytes()
    return header + b"\x80\x02" + one_tensor() + b"." + pickle.dumps(["0"], 2) + storage


@pytest.mark.slow
@pytest.mark.parametrize(("zipped", "protocol"), [(True, 2), (True, 4), (False, 2)])
def test_matches_torch(zipped, protocol, tmp_path):
    import torch

    base = torch.randn(6, 10)
    state = torch.nn.Linear(3, 4).state_dict()
    state.update(
        base=base,
        transposed=base.T,
        strided=base[1::2, 3:9:3],
        bfloat16=base.bfloat16(),
        float16=base.half(),
        parameter=torch.nn.Parameter(base * 2),
        scalar=torch.tensor(7),
        empty=torch.zeros(0, 3),
    )
    path = tmp_path / "state.pth"
    torch.save(state, path, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    got = read_pth(path)
    assert list(got) == list(state)
    for name, tensor in state.items():
        assert f"torch.{got[name].dtype.name}" == str(tensor.dtype)
        np.testing.assert_array_equal(got[name].astype(float), tensor.detach().double().numpy())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["meta-llama1", "meta-llama2", "meta-llama31"])
def test_matches_torch_on_metas_shards(name):
    import torch

    path = REFERENCE / name / "consolidated.01.pth"
    got, expected = read_pth(path), torch.load(path)
    assert got.keys() == expected.keys()
    for key, tensor in expected.items():
        np.testing.assert_array_equal(got[key].astype(np.float32), tensor.float().numpy())


def test_reads_zip64_and_the_legacy_format(tmp_path, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 1)
    write_archive(tmp_path / "zip64.pth", one_tensor(), {"data/0": FLOATS.tobytes()})
    (tmp_path / "legacy.pth").write_bytes(legacy_file())
    for name in ("zip64.pth", "legacy.pth"):
        np.testing.assert_array_equal(read_pth(tmp_path / name)["w"], FLOATS.reshape(3, 4))


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("data", [b"", b"\xff" * 9, b"\xff" * 999], ids=len)
def test_a_bytesio_is_skipped_only_as_a_modules_extra_state(data, protocol, tmp_path):
    def read(name):
        opcodes = pickle.dumps({name: io.BytesIO(data)}, protocol)[2:-1] + one_tensor()[1:]
        write_archive(tmp_path / "a.pth", opcodes, {"data/0": FLOATS.tobytes()})
        return read_pth(tmp_path / "a.pth")

    assert list(read("wo._extra_state")) == ["w"]
    with pytest.raises(jaxllama.Error, match=r"'wo\.weight', which is not a tensor"):
        read("wo.weight")


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("name", ["w", "wo._extra_state"])
def test_a_pickle_that_names_code_is_refused_and_not_run(name, protocol, tmp_path):
    class MakesAFile:
        def __reduce__(self):
            return open, (str(tmp_path / "made"), "w")

    write_archive(tmp_path / "a.pth", pickle.dumps({name: MakesAFile()}, protocol)[2:-1])
    with pytest.raises(jaxllama.Error, match=r"names '_?io\.open'"):
        read_pth(tmp_path / "a.pth")
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("opcodes", "message"),
    [
        (one_tensor(offset=1), "beyond its storage"),
        (one_tensor(shape=(10**6, 10**6), strides=(0, 0)), "beyond its storage"),
        (one_tensor(strides=(-4, 1)), "out of range"),
        (literal({"model": {}}), "'model', which is not a tensor"),
        (literal([1]), "other than a dict"),
        (b"Nr\xff\xff\xff\x7f", "other than a dict"),  # pickle would grow its memo to 32 GB
        (b"})" + b"\x85" * 10**5 + b"Ns", "not a name"),  # hashing it would recurse as deep
        (b"\x96" + (2**40).to_bytes(8, "little"), "damaged"),
    ],
    ids=range(8),
)
def test_a_malformed_pickle_is_refused(opcodes, message, tmp_path):
    write_archive(tmp_path / "a.pth", opcodes, {"data/0": FLOATS.tobytes()})
    with pytest.raises(jaxllama.Error, match=message):
        read_pth(tmp_path / "a.pth")


def test_compressed_and_big_endian_files_are_refused(tmp_path):
    path, entries = tmp_path / "a.pth", {"data/0": FLOATS.tobytes()}
    write_archive(path, one_tensor(), entries, zipfile.ZIP_DEFLATED)
    with pytest.raises(jaxllama.Error, match="compressed"):
        read_pth(path)
    write_archive(path, one_tensor(), entries | {"byteorder": b"big"})
    with pytest.raises(jaxllama.Error, match="not little-endian"):
        read_pth(path)


def mutate(data, regions, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 8])):
        at, size = rng.choice(rng.choice(regions)), rng.choice([1, 1, 1, 2, 4, 8])
        source = rng.choice(rng.choice(regions))
        choices = [rng.randbytes(size), b"\xff" * size, bytes(size), data[source : source + size]]
        data[at : at + size] = rng.choice(choices)
    return data[: rng.randrange(len(data))] if rng.random() < 0.05 else data


@pytest.mark.parametrize("kind", [slow("zip"), "legacy"])
def test_fuzzed_files_give_tensors_or_a_clear_error(kind, tmp_path, rounds=500):
    if kind == "zip":
        original = (TINY / "consolidated.00.pth").read_bytes()
        archive = zipfile.ZipFile(io.BytesIO(original))
        headers = [e.header_offset + i for e in archive.infolist() for i in range(30)]
        # The pickle, the local headers and the central directory: the rest is only weights.
        regions = [range(archive.infolist()[1].header_offset), headers]
        regions += [range(archive.start_dir, len(original)), range(len(original))[-100:]]
    else:
        original = legacy_file()
        regions = [range(len(original))]
    rng, path, read = random.Random(0), tmp_path / "fuzzed.pth", 0
    tracemalloc.start()
    try:
        for _ in range(rounds):
            path.write_bytes(mutate(original, regions, rng))
            start = time.process_time()
            with contextlib.suppress(jaxllama.Error):
                assert all(len(t.tobytes()) <= len(original) for t in read_pth(path).values())
                read += 1
            assert time.process_time() - start < 5
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()
    assert 0 < read < rounds
