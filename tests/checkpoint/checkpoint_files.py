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


def write_llama4(folder, params, tensors, n_shards=2):
    """Meta's shards, with the published names, from a model's own `tensors`."""
    folder.mkdir()
    (folder / "params.json").write_text(json.dumps(params))
    shutil.copy(REFERENCE / "olmo-tied" / "tokenizer.json", folder)
    for i in range(n_shards):
        shard = llama4_shard(params, tensors, i, n_shards)
        write_pth(folder / f"consolidated.{i:02}.pth", shard)
    return folder


def llama4_shard(params, tensors, i, n_shards):
    dim = params["dim"]

    def part(name, axis=0):
        return np.split(tensors[f"{name}.weight"], n_shards, axis)[i]

    def interleaved(name):
        halves = part(name).reshape(-1, 2, dim // params["n_heads"] // 2, dim)
        return halves.swapaxes(1, 2).reshape(-1, dim)

    def input_major(name, axis):
        return np.concatenate([expert.T for expert in part(name, axis)])

    shard = {
        "tok_embeddings.weight": part("embed"),
        "norm.weight": tensors["norm.weight"],
        "output.weight": part("unembed"),
        "vision_embeddings.vision_encoder.class_embedding": np.ones(3, np.float32),
        "vision_projection.weight": np.ones((2, 3), np.float32),
    }
    for layer in range(params["n_layers"]):
        attention, mlp = f"blocks.{layer}.attention", f"blocks.{layer}.mlp"
        qkv = interleaved(f"{attention}.q"), interleaved(f"{attention}.k"), part(f"{attention}.v")
        own = {
            "wqkv.layer_norm_weight": tensors[f"{attention}_norm.weight"],
            "wqkv.weight": np.concatenate(qkv),
            "wo.weight": part(f"{attention}.out", 1),
        }
        shard |= {f"layers.{layer}.attention.{name}": x for name, x in own.items()}
        if f"{mlp}.router.weight" in tensors:
            own = {
                "norm.weight": tensors[f"{mlp}_norm.weight"],
                "router_DE": tensors[f"{mlp}.router.weight"].T,
                "experts.moe_w_in_eD_F": input_major(f"{mlp}.experts.gate", 1),
                "experts.moe_w_swiglu_eD_F": input_major(f"{mlp}.experts.up", 1),
                "experts.moe_w_out_eF_D": input_major(f"{mlp}.experts.down", 2),
                "w_in_shared_FD.weight": part(f"{mlp}.shared.gate"),
                "w_swiglu_FD.weight": part(f"{mlp}.shared.up"),
                "w_out_shared_DF.weight": part(f"{mlp}.shared.down", 1),
                "running_gate_stats_3E": np.full((3, 4), i, np.float32),
                "expert_activation_DE": np.full((dim, 4), i, np.float32),
            }
        else:
            own = {
                "mlp.layer_norm_weight": tensors[f"{mlp}_norm.weight"],
                "mlp.fc1_weight": np.concatenate([part(f"{mlp}.gate"), part(f"{mlp}.up")]),
                "mlp.fc2_weight": part(f"{mlp}.down", 1),
            }
        shard |= {f"layers.{layer}.feed_forward.{name}": x for name, x in own.items()}
    return shard
