"""A new file format is one `Reader` and one registration."""

import json
import shutil

import numpy as np
import pytest
from checkpoint_files import arrays, assert_same_bits
from support import TINY, load, run_command
from test_hub_download import REPO, hub  # noqa: F401

import jaxllama
from convert import convert
from jaxllama.checkpoint import Checkpoint, matching, open_checkpoint, readers
from jaxllama.config import ModelConfig
from jaxllama.tokenizer import Tokenizer
from jaxllama.tokenizer.sentencepiece_model import SentencePieceModel

FIELDS = "dim n_layers n_heads n_kv_heads head_dim ffn_dim vocab_size context_length norm_eps"


class ToyReader(readers.SingleFileReader):
    """A NumPy archive with the config and the tokenizer among its arrays."""

    config_pattern = "*.toy"

    def read_config(self):
        return ModelConfig(**json.loads(np.load(self.path)["config"].item()))

    def open(self):
        config, archive = self.read_config(), np.load(self.path)
        tensors = {name: archive[name] for name in archive if name.endswith(".weight")}
        matching.check_tensors(self.path, tensors, config.tensor_shapes())
        return Checkpoint(config, tensors, self.path)

    def read_tokenizer(self):
        vocabulary = SentencePieceModel(np.load(self.path)["tokenizer"].tobytes(), self.path)
        return Tokenizer(vocabulary, vocabulary.defaults)


@pytest.fixture
def toy(tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "READERS", [*readers.READERS, ToyReader])
    tiny, path = open_checkpoint(TINY), tmp_path / "toys" / "tiny.toy"
    path.parent.mkdir()
    with path.open("wb") as file:
        np.savez(
            file,
            config=json.dumps({name: getattr(tiny.config, name) for name in FIELDS.split()}),
            tokenizer=np.fromfile(TINY / "tokenizer.model", np.uint8),
            **{name: array.astype(np.float32) for name, array in arrays(tiny).items()},
        )
    return path


def test_it_loads_and_gives_the_same_text(toy):
    got, expected = (
        load(source).generate("the cat", max_gen_len=4, temperature=0) for source in (toy, TINY)
    )
    assert (got.tokens, got.text) == (expected.tokens, expected.text)


def test_it_converts_and_the_commands_take_it(toy, tmp_path, capsys):
    output = convert(toy, tmp_path / "out", verify=True)
    assert_same_bits(arrays(open_checkpoint(output)), arrays(open_checkpoint(toy)))
    ids = [jaxllama.load_tokenizer(each).encode("the cat") for each in (toy, output, TINY)]
    assert ids[0] == ids[1] == ids[2]
    assert run_command(capsys, "plan", f"--model={toy}")[0] == 0
    assert f"{toy} has no checksums" in run_command(capsys, "verify", f"--model={toy}")[1]


def test_it_comes_from_a_folder_or_the_hub_unless_there_are_several(toy, hub):  # noqa: F811
    hub.revisions["main"] = toy.parent
    assert open_checkpoint(toy.parent).path == toy
    downloaded = open_checkpoint(REPO).path
    hub.fault = ConnectionError("no route")
    assert open_checkpoint(REPO).path == downloaded
    assert hub.requests == ["info", "tiny.toy", "info"]

    shutil.copy(toy, toy.with_name("other.toy"))
    assert open_checkpoint(toy).path == toy
    with pytest.raises(jaxllama.Error, match=r"several models: other\.toy, tiny\.toy"):
        open_checkpoint(toy.parent)
