"""Writes and alters small checkpoints, without torch."""

import json
import pickle
import shutil
import zipfile

import numpy as np
import safetensors.numpy
from support import REFERENCE

STORAGES = {
    "bfloat16": "BFloat16",
    "float16": "Half",
    "float32": "Float",
    "int8": "Char",
    "int32": "Int",
}


def copy_of(name, tmp_path):
    return shutil.copytree(REFERENCE / name, tmp_path / name)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_safetensors(path, changes):
    """A value of None removes the tensor."""
    tensors = safetensors.numpy.load_file(path) | changes
    path.write_bytes(safetensors.numpy.save({k: v for k, v in tensors.items() if v is not None}))


def whole(tensor):
    return np.array(tensor[(slice(None),) * len(tensor.shape)])


def arrays(checkpoint):
    return {name: whole(tensor) for name, tensor in checkpoint.tensors.items()}


def assert_same_bits(got, expected):
    assert got.keys() == expected.keys()
    for name, array in expected.items():
        assert (got[name].dtype, got[name].shape) == (array.dtype, array.shape), name
        assert got[name].tobytes() == array.tobytes(), name


def literal(*values):
    """The opcodes that push plain values."""
    return b"".join(pickle.dumps(value, 2)[2:-1] for value in values)


def pickled_tensor(key, dtype, offset, shape, strides):
    storage = f"ctorch\n{STORAGES[dtype]}Storage\n".encode()
    reference = b"(" + literal("storage") + storage + literal(key, "cpu", 0) + b"tQ"
    arguments = b"(" + reference + literal(offset, shape, strides, False, {}) + b"t"
    return b"ctorch._utils\n_rebuild_tensor_v2\n" + arguments + b"R"


def write_archive(path, opcodes, entries=(), compression=zipfile.ZIP_STORED):
    scratch = path.with_suffix(".new")  # `path` may be mapped
    with zipfile.ZipFile(scratch, "w", compression) as archive:
        archive.writestr("top/data.pkl", b"\x80\x02" + opcodes + b".")
        for name, data in dict(entries).items():
            archive.writestr(f"top/{name}", data)
    scratch.replace(path)


def write_pth(path, tensors):
    opcodes, entries = b"}", {}
    for key, (name, array) in enumerate(tensors.items()):
        array = np.ascontiguousarray(array)
        strides = tuple(stride // array.itemsize for stride in array.strides)
        opcodes += literal(name)
        opcodes += pickled_tensor(str(key), array.dtype.name, 0, array.shape, strides) + b"s"
        entries[f"data/{key}"] = array.tobytes()
    write_archive(path, opcodes, entries)


def random_meta_weights(dim=48, kv_rows=16, ffn=128, vocab=512):
    shapes = {"tok_embeddings": (vocab, dim), "output": (vocab, dim), "norm": (dim,)}
    layer = {
        "attention.wq": (dim, dim),
        "attention.wk": (kv_rows, dim),
        "attention.wv": (kv_rows, dim),
        "attention.wo": (dim, dim),
        "feed_forward.w1": (ffn, dim),
        "feed_forward.w2": (dim, ffn),
        "feed_forward.w3": (ffn, dim),
        "attention_norm": (dim,),
        "ffn_norm": (dim,),
    }
    shapes |= {f"layers.0.{name}": shape for name, shape in layer.items()}
    rng = np.random.default_rng(0)
    return {f"{n}.weight": rng.normal(0, 0.2, s).astype(np.float32) for n, s in shapes.items()}


def write_meta(folder, weights, n_shards, embedding_axis=1, **params):
    """By default, for `random_meta_weights`: one layer of 12 heads and 4 KV heads."""
    folder.mkdir()
    defaults = {"dim": 48, "n_heads": 12, "n_kv_heads": 4, "n_layers": 1, "multiple_of": 32}
    (folder / "params.json").write_text(json.dumps(defaults | params))
    shutil.copy(REFERENCE / "meta-llama2" / "tokenizer.model", folder)
    for i in range(n_shards):
        shard = {}
        for name, array in weights.items():
            axis = embedding_axis if "tok_" in name else int(".wo." in name or ".w2." in name)
            shard[name] = array if array.ndim == 1 else np.split(array, n_shards, axis)[i]
        write_pth(folder / f"consolidated.{i:02}.pth", shard)
    return folder
