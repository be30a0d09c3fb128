"""Every byte of our own files that is used is checked, and what others rewrite still loads."""

import json
import os
import shutil

import numpy as np
import pytest
import safetensors.numpy
import xxhash
from checkpoint_files import arrays, assert_same_bits, edit_json
from support import REFERENCE, TINY, load, run_command

import jaxllama
from convert import convert
from jaxllama.checkpoint import manifest, open_checkpoint, read_config
from jaxllama.checkpoint.sources import hub_id
from jaxllama.lora.peft_format import read_adapter

pytestmark = pytest.mark.filterwarnings("error")

DATA = REFERENCE.parent
EXPORTS = ["export-v1", "export-v2"]
ADAPTER, CONVERTED = "adapter-v1-manifest", "converted-v2-manifest-v2"


@pytest.fixture
def copy(tmp_path):
    return lambda name: shutil.copytree(DATA / name, tmp_path / name)


def use(folder):
    """Reads all that `load` would."""
    if (folder / "adapter_config.json").exists():
        return read_adapter(folder, read_config(TINY))
    return arrays(open_checkpoint(folder))


def flipped(data, at, bit=0):
    return data[:at] + bytes([data[at] ^ (1 << bit)]) + data[at + 1 :]


def rewrite(path, keep_metadata=False):
    """Doubles every tensor, with the library that transformers and peft use."""
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata() if keep_metadata else {"format": "pt"}
    tensors = {name: 2 * x for name, x in safetensors.numpy.load_file(path).items()}
    path.write_bytes(safetensors.numpy.save(tensors, metadata))


@pytest.mark.parametrize("name", [*EXPORTS, "converted-v2-manifest-v2"])
def test_each_stored_version_opens_whole_and_verifies(name, capsys):
    assert_same_bits(use(DATA / name), use(DATA / "converted-v2"))
    assert run_command(capsys, "verify", f"--model={DATA / name}")[0] == 0


def test_the_stored_adapter_with_a_manifest_opens_whole_and_verifies(capsys):
    assert use(DATA / ADAPTER).digest() == use(DATA / "adapter-v1").digest()
    assert run_command(capsys, "verify", f"--model={DATA / ADAPTER}")[0] == 0


@pytest.mark.parametrize("name", [*EXPORTS, ADAPTER, "converted-v1-checksums", CONVERTED])
def test_a_flipped_bit_in_any_file_is_refused_by_name(name, copy):
    folder, rng = copy(name), np.random.default_rng(0)
    listing = manifest.read(folder)
    for file in listing.files:
        if not listing.sizes and file.endswith((".json", ".jinja")):
            continue  # nothing tells damage from an edit
        path, data = folder / file, (folder / file).read_bytes()
        # In a safetensors file, the first two are the header's length and the header.
        for at in [rng.integers(len(data))] if "/" in file else [0, 30, len(data) // 2, -1]:
            path.write_bytes(flipped(data, at % len(data), rng.integers(8)))
            with pytest.raises(jaxllama.Error, match=f"{path} is damaged"):
                use(folder)
        path.write_bytes(data)


@pytest.mark.parametrize("name", [*EXPORTS, ADAPTER])
@pytest.mark.parametrize("filler", [b"", b"\0"], ids=["cut short", "never filled"])
def test_a_copy_that_stopped_is_refused_by_name(name, filler, copy):
    folder = copy(name)
    for path in [*folder.glob("*.safetensors"), *folder.glob("*config.json")]:
        data = path.read_bytes()
        half = len(data) // 2
        path.write_bytes(data[:half] + filler * (len(data) - half))
        with pytest.raises(jaxllama.Error, match=path.name):
            use(folder)
            jaxllama.load_tokenizer(folder)
        path.write_bytes(data)


def test_no_flipped_bit_in_a_manifest_turns_the_check_of_the_weights_off(copy):
    folder = copy(ADAPTER)
    weights, path = folder / "adapter_model.safetensors", folder / manifest.NAME
    weights.write_bytes(flipped(weights.read_bytes(), weights.stat().st_size - 4))
    data, config = path.read_bytes(), read_config(TINY)
    size = data.index(b"%d" % weights.stat().st_size, data.index(b'"sizes"'))
    # A second fault in the very size of the damaged file makes it look rewritten.
    for at in set(range(len(data))) - set(range(size, size + 4)):
        path.write_bytes(flipped(data, at))
        with pytest.raises(jaxllama.Error):
            read_adapter(folder, config)


def test_a_newer_manifest_is_refused(copy):
    edit_json((folder := copy("export-v2")) / manifest.NAME, format_version=3)
    with pytest.raises(jaxllama.Error, match=r"format_version is 3.*Upgrade"):
        use(folder)


def test_a_large_file_has_a_checksum_for_each_4_mib(tmp_path):
    data = np.random.default_rng(0).bytes(2**22 + 5)
    (tmp_path / "large").write_bytes(data)
    manifest.write(tmp_path)
    expected = xxhash.xxh3_64_hexdigest(data[:-5]) + xxhash.xxh3_64_hexdigest(data[-5:])
    stored = json.loads((tmp_path / manifest.NAME).read_text())
    assert (stored["blocks"], stored["sizes"]) == ({"large": expected}, {"large": len(data)})


@pytest.mark.parametrize(
    ("to", "file"), [("orbax", "weights/0000/embed.weight/0.0"), ("hf", "model.safetensors")]
)
def test_each_block_is_checked_once_and_only_if_it_is_used(to, file, tmp_path, monkeypatch):
    for name in ("BLOCK_BYTES", "_READ_BYTES"):
        monkeypatch.setattr(manifest, name, 4096)
    folder, expected = convert(TINY, tmp_path / "out", to=to), use(TINY)["embed.weight"]
    data = (folder / file).read_bytes()
    (folder / file).write_bytes(flipped(data, data.index(expected[300].tobytes()) + 9))
    hashed, digest = [], xxhash.xxh3_64_hexdigest
    embed = open_checkpoint(folder).tensors["embed.weight"]
    monkeypatch.setattr(xxhash, "xxh3_64_hexdigest", lambda x: hashed.append(len(x)) or digest(x))
    for _ in range(2):
        assert embed[0:256, :].tobytes() == expected[:256].tobytes()
    assert sum(hashed) == pytest.approx(expected[:256].nbytes, abs=4096)
    for index in (np.s_[300:301, :], np.s_[0:512, 40:48]):
        with pytest.raises(jaxllama.Error, match=f"{file} is damaged"):
            embed[index]
    for settings in ({}, {"mesh": "tensor=4"}, {"quantize": "int8"}):
        with pytest.raises(jaxllama.Error, match=f"{file} is damaged"):
            load(folder, **settings)


def test_a_tokenizer_is_checked_apart_from_its_model(copy):
    path = copy("converted-v1-checksums") / "tokenizer.model"
    path.write_bytes(flipped(path.read_bytes(), 3000))
    for given in (path, path.parent):
        with pytest.raises(jaxllama.Error, match=f"{path} is damaged"):
            jaxllama.load_tokenizer(given)
        with pytest.raises(jaxllama.Error, match=f"{path} is damaged"):
            load(tokenizer=given)


@pytest.mark.parametrize("name", EXPORTS)
def test_an_export_that_another_program_rewrote_loads(name, copy):
    folder = copy(name)
    rewrite(folder / "model.safetensors")
    for file in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()), indent=1))
    assert_same_bits(use(folder), {key: 2 * x for key, x in use(DATA / name).items()})
    assert jaxllama.load_tokenizer(folder).encode("a b")


@pytest.mark.parametrize("keep_metadata", [False, True])
def test_an_adapter_that_another_program_rewrote_loads(keep_metadata, copy):
    folder, module = copy(ADAPTER), "blocks.0.attention.v"
    before = use(folder).loras[module]
    rewrite(folder / "adapter_model.safetensors", keep_metadata)
    np.testing.assert_array_equal(use(folder).loras[module].a, 2 * before.a)


def test_an_edit_that_keeps_the_size_must_be_declared(copy):
    path = (folder := copy(ADAPTER)) / "adapter_config.json"
    text = path.read_text()

    def scale_with(alpha):
        path.write_text(text.replace('"lora_alpha": 4', f'"lora_alpha": {alpha}'))
        return use(folder).loras["blocks.0.attention.v"].scale

    assert (scale_with(16), scale_with("6.0")) == (8, 3)
    with pytest.raises(jaxllama.Error, match="on purpose, remove its line"):
        scale_with(8)
    lines = (folder / manifest.NAME).read_text().splitlines(keepends=True)
    (folder / manifest.NAME).write_text("".join(x for x in lines if 'json": "' not in x))
    assert scale_with(6) == 3


def test_json_dump_may_keep_the_size(copy):
    path = (folder := copy(ADAPTER)) / "adapter_config.json"
    size = path.stat().st_size
    path.write_text(json.dumps(json.loads(path.read_text()) | {"lora_alpha": 16}, indent=2))
    assert (path.stat().st_size, use(folder).loras["blocks.0.attention.v"].scale) == (size, 8)


@pytest.mark.parametrize("to", ["orbax", "hf"])
def test_a_changed_byte_and_a_cut_template_are_refused_and_not_converted(to, tmp_path):
    folder = convert(TINY, tmp_path / "out", to=to)
    template, config = folder / "chat_template.jinja", folder / "config.json"
    template.write_text("one\ntwo\n")
    manifest.write(folder)
    for path, old, new in ((template, "two\n", ""), (config, "10000.0", "70000.0")):
        text = path.read_text()
        path.write_text(text.replace(old, new))
        with pytest.raises(jaxllama.Error, match=f"{path} is damaged.* on purpose"):
            convert(folder, tmp_path / "again")
        path.write_text(text)
    template.write_text("a longer one")
    assert jaxllama.load_tokenizer(folder).settings.chat_template == "a longer one"


@pytest.mark.parametrize("name", [*EXPORTS, ADAPTER])
def test_a_lost_file_is_refused_unless_the_weights_were_rewritten(name, copy):
    path = (folder := copy(name)) / "generation_config.json"
    if name == ADAPTER:
        path.write_text("{}")
        manifest.write(folder)
    path.unlink()
    with pytest.raises(jaxllama.Error, match=f"{path} is missing.* on purpose"):
        use(folder)
    listed = (folder / manifest.NAME).read_text()
    stored = json.loads(listed)
    stored["files"].remove(path.name)
    for section in ("checksums", "sizes"):
        stored.get(section, {}).pop(path.name, None)
    (folder / manifest.NAME).write_text(json.dumps(stored))
    assert use(folder)
    (folder / manifest.NAME).write_text(listed)
    rewrite(*folder.glob("*.safetensors"))
    assert use(folder)


def test_an_older_export_loads_with_an_edited_tokenizer(copy):
    path = copy("export-v1") / "tokenizer.json"
    path.write_text(" " + path.read_text())
    assert jaxllama.load_tokenizer(path).encode("a b")


def test_nothing_that_we_write_holds_a_path_of_this_machine(tmp_path):
    source = shutil.copytree(TINY, tmp_path / "private" / "base")
    llm, out = load(source), tmp_path / "private" / "out"
    convert(source, out / "converted")
    llm.save(out / "export", to="hf")
    llm.add_adapter(2)
    llm.save_adapter(out / "adapter")
    for path in filter(os.path.isfile, out.rglob("*")):
        assert b"private" not in path.read_bytes(), path
    config = json.loads((out / "adapter" / "adapter_config.json").read_text())
    assert config["base_model_name_or_path"] is None


def test_an_adapter_names_a_base_on_the_hub_by_its_id(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "private" / "base").mkdir(parents=True)
    cached = "/home/me/.cache/huggingface/hub/models--owner--model/snapshots/0123"
    sources = ["owner/model", cached, "llama2-7b", "private/base", "~/private/base/"]
    assert list(map(hub_id, sources)) == ["owner/model", "owner/model", None, None, None]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_what_transformers_and_peft_save_over_our_files_loads(tmp_path):
    import peft
    import torch
    import transformers

    base, adapter, ids = convert(TINY, tmp_path / "base", to="hf"), tmp_path / "adapter", [5, 6, 7]
    llm = load(base)
    llm.add_adapter(2, targets="v")
    llm.save_adapter(adapter)
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    model.model.norm.weight.data *= 2
    model.save_pretrained(base)
    transformers.AutoTokenizer.from_pretrained(base).save_pretrained(base)
    model = peft.PeftModel.from_pretrained(model, adapter)
    for name, parameter in model.named_parameters():
        parameter.data += 0.1 * ("lora_B" in name)
    model.save_pretrained(adapter)
    expected = model(torch.tensor([ids])).logits[0].detach()
    np.testing.assert_allclose(load(base, adapter=adapter).logits(ids), expected, atol=1e-4)
