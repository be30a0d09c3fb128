"""Damage to stored files is named by `verify`, and gets no fresh checksum from the converter."""

import hashlib
import json
import shutil

import pytest
import xxhash
from checkpoint_files import arrays, assert_same_bits, copy_of, edit_json
from support import REFERENCE, ROOT, TINY, run_command

import jaxllama
from convert import convert
from jaxllama.checkpoint import manifest, open_checkpoint

DATA = ROOT / "tests" / "data"
EMBEDDING = "weights/0000/embed.weight/0.0"
NORM = "weights/0000/norm.weight/0"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(DATA / "converted-v1-checksums", tmp_path / "model")


@pytest.fixture
def verify(capsys):
    def run(folder):
        capsys.readouterr()
        status, out, err = run_command(capsys, "verify", f"--model={folder}")
        assert ("Verified" in out) == (status == 0)
        return status, out + err

    return run


def flip(path, share=0.25):
    data = bytearray(path.read_bytes())
    data[int(share * len(data))] ^= 1
    path.write_bytes(data)


def fill_with_zeros(path, share=0):
    data = path.read_bytes()
    path.write_bytes(data[: int(share * len(data))].ljust(len(data), b"\0"))


def read_manifest(folder):
    return json.loads((folder / manifest.NAME).read_text())


@pytest.mark.filterwarnings("error")
def test_a_stored_folder_with_checksums_opens_and_verifies(folder, verify):
    assert open_checkpoint(folder).config.dim == 32
    assert verify(folder)[0] == 0


@pytest.mark.parametrize("to", ["orbax", "hf"])
def test_every_written_file_gets_the_checksum_that_the_manual_states(to, tmp_path, verify):
    folder = convert(TINY, tmp_path / "out", to=to)
    paths = [path for path in folder.rglob("*") if path.is_file() and path.name != manifest.NAME]
    expected = {str(p.relative_to(folder)): xxhash.xxh3_64_hexdigest(p.read_bytes()) for p in paths}
    assert read_manifest(folder)["checksums"] == expected
    assert read_manifest(folder)["files"] == sorted(expected)  # which the first release reads
    assert verify(folder)[0] == 0


@pytest.mark.parametrize("damage", [flip, fill_with_zeros, lambda path: path.unlink()])
def test_verify_names_any_one_damaged_file(damage, folder, verify):
    for path in (folder / name for name in read_manifest(folder)["files"]):
        data = path.read_bytes()
        damage(path)
        status, said = verify(folder)
        assert (status, f"{path} " in said, "Error: 1 of" in said) == (1, True, True), said
        path.write_bytes(data)


def test_verify_names_all_the_damaged_files(folder, verify):
    flip(folder / EMBEDDING)
    fill_with_zeros(folder / NORM)
    (folder / "config.json").unlink()
    status, said = verify(folder)
    assert status == 1
    for fault in (f"{EMBEDDING} is damaged", f"{NORM} is damaged", "config.json is missing"):
        assert fault in said


def test_no_flipped_bit_in_the_manifest_passes_for_verified(folder, verify):
    path = folder / manifest.NAME
    text = path.read_text()
    in_keys = [text.index(f'"{key}"') + 1 for key in ("files", "checksums")]
    in_names = [text.index(NORM), text.rindex(NORM)]
    for at in (0, *in_keys, *in_names, text.index(read_manifest(folder)["checksums"][EMBEDDING])):
        path.write_text(text[:at] + chr(ord(text[at]) ^ 1) + text[at + 1 :])
        assert verify(folder)[0] in (1, 3)


@pytest.mark.parametrize("name", ["converted-v1", "converted-v1-int4", "reference/olmo-tied"])
def test_a_folder_without_checksums_is_not_called_verified(name, verify):
    status, said = verify(DATA / name)
    assert (status, "has no checksums" in said) == (3, True)


def test_without_checksums_lost_and_cut_files_are_still_named(tmp_path, verify):
    folder = shutil.copytree(DATA / "converted-v1", tmp_path / "old")
    (folder / NORM).write_bytes(b"cut")
    status, said = verify(folder)
    assert (status, f"{NORM} is truncated" in said) == (1, True)
    (folder / EMBEDDING).unlink()
    status, said = verify(folder)
    assert (status, f"{EMBEDDING} is missing" in said) == (1, True)


def test_one_tensor_without_a_checksum_is_enough_to_leave_a_folder_unverified(folder, verify):
    edit_json(folder / manifest.NAME, checksums=read_manifest(folder)["checksums"] | {NORM: None})
    status, said = verify(folder)
    assert (status, f"{NORM} has no checksum" in said) == (3, True)


@pytest.mark.parametrize("damage", [flip, fill_with_zeros])
@pytest.mark.parametrize("name", [EMBEDDING, NORM, "tokenizer.model"])
def test_load_refuses_a_damaged_file(name, damage, folder):
    damage(folder / name)
    with pytest.raises(jaxllama.Error, match=f"{name} is damaged"):
        jaxllama.load(folder)


@pytest.mark.parametrize("written", [0, 0.9])
def test_load_refuses_a_large_file_that_was_never_filled(written, folder):
    fill_with_zeros(folder / EMBEDDING, written)
    with pytest.raises(jaxllama.Error, match=f"{EMBEDDING} is damaged"):
        jaxllama.load(folder)


@pytest.mark.parametrize("to", ["orbax", "hf"])
def test_damage_gets_no_fresh_checksum(to, folder, tmp_path):
    flip(folder / EMBEDDING)
    with pytest.raises(jaxllama.Error, match=f"{EMBEDDING} is damaged"):
        convert(folder, tmp_path / "out", to=to, dtype="float16")
    assert list(tmp_path.iterdir()) == [folder]


def test_a_damaged_export_gets_no_fresh_checksum(folder, tmp_path):
    exported = convert(folder, tmp_path / "hf", to="hf")
    assert_same_bits(arrays(open_checkpoint(exported)), arrays(open_checkpoint(folder)))
    flip(exported / "model.safetensors")
    with pytest.raises(jaxllama.Error, match=r"model\.safetensors is damaged"):
        convert(exported, tmp_path / "out")


@pytest.mark.filterwarnings("error")
def test_a_template_may_be_added_and_edited(folder, tmp_path, verify):
    (folder / "chat_template.jinja").write_text("one")
    open_checkpoint(folder)
    status, said = verify(folder)
    assert (status, "chat_template.jinja has no checksum" in said) == (0, True)

    manifest.write(folder)
    (folder / "chat_template.jinja").write_text("three")
    open_checkpoint(folder)
    status, said = verify(folder)
    assert (status, "If you changed it on purpose" in said) == (1, True)
    exported = convert(folder, tmp_path / "hf", to="hf")
    assert (exported / "chat_template.jinja").read_text() == "three"


@pytest.mark.filterwarnings("error")
def test_an_edited_config_is_used_and_verify_says_how_to_accept_it(folder, tmp_path, verify):
    model = json.loads((folder / "config.json").read_text())["model"]
    edit_json(folder / "config.json", model=model | {"context_length": 99})
    assert open_checkpoint(convert(folder, tmp_path / "out")).config.context_length == 99
    status, said = verify(folder)
    assert (status, "remove its line" in said) == (1, True)

    lines = (folder / manifest.NAME).read_text().splitlines(keepends=True)
    (folder / manifest.NAME).write_text("".join(x for x in lines if '"config.json":' not in x))
    assert open_checkpoint(folder).config.context_length == 99
    assert verify(folder)[0] == 0


def test_metas_checklists_are_checked(tmp_path, verify):
    folder = copy_of("meta-llama2", tmp_path)
    tokenizer = (folder / "tokenizer.model").rename(tmp_path / "tokenizer.model")
    md5 = hashlib.md5(tokenizer.read_bytes()).hexdigest()
    (tmp_path / "tokenizer_checklist.chk").write_text(f"{md5}  tokenizer.model\n")
    assert verify(folder)[0] == 0
    flip(tokenizer)
    flip(folder / "consolidated.01.pth")
    (folder / "params.json").unlink()
    status, said = verify(folder)
    assert status == 1
    assert "consolidated.00.pth" not in said
    for fault in ("01.pth does not match", "tokenizer.model does not", "params.json is missing"):
        assert fault in said


def test_a_checklist_may_have_its_sums_in_capitals(tmp_path, verify):
    checklist = copy_of("meta-llama2", tmp_path) / "checklist.chk"
    lines = checklist.read_text().splitlines(keepends=True)
    checklist.write_text("".join(line[:32].upper() + line[32:] for line in lines))
    assert verify(checklist.parent)[0] == 0


def test_without_a_checklist_the_crcs_of_torch_are_checked(tmp_path, verify):
    folder = copy_of("meta-llama2", tmp_path)
    (folder / "checklist.chk").unlink()
    assert verify(folder)[0] == 0
    flip(folder / "consolidated.01.pth")
    status, said = verify(folder)
    assert (status, "consolidated.01.pth is damaged" in said) == (1, True)


def test_the_hubs_cache_is_checked_by_the_names_of_its_blobs(tmp_path, verify):
    snapshot, blobs = tmp_path / "snapshots" / "commit", tmp_path / "blobs"
    snapshot.mkdir(parents=True)
    blobs.mkdir()
    for name in ("config.json", "model.safetensors"):
        data = (REFERENCE / "olmo-tied" / name).read_bytes()
        in_git = hashlib.sha1(f"blob {len(data)}\0".encode() + data)
        blob = (in_git if name == "config.json" else hashlib.sha256(data)).hexdigest()
        (blobs / blob).write_bytes(data)
        (snapshot / name).symlink_to(f"../../blobs/{blob}")
    assert verify(snapshot)[0] == 0
    for link in snapshot.iterdir():
        flip(link)
        status, said = verify(snapshot)
        assert (status, f"{link} is damaged" in said) == (1, True)
        assert f"Delete {link.resolve()}" in said


@pytest.mark.parametrize(
    ("model", "message"),
    [("", "--model is required"), ("/no/such/model", "does not exist"), (DATA, "not a model's")],
)
def test_a_mistake_gets_one_line(model, message, verify):
    status, said = verify(model)
    (line,) = said.splitlines()
    assert (status, message in line) == (1, True)
