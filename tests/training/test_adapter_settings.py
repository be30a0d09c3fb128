"""An adapter's own chat template, end token and sampling, where it adds no token."""

import json
import shutil

import pytest
from adapter_files import write_peft
from support import TINY, load

import jaxllama
from convert import convert
from jaxllama.loading import prepare
from jaxllama.sampling.options import Options
from jaxllama.tokenizer import export_for_transformers

TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}bot:"
HELLO = {"messages": [{"role": "user", "content": "Hi"}]}
UNK = 0  # a special token that the base does not end with


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    return convert(TINY, tmp_path_factory.mktemp("exported") / "tiny", to="hf")


def write(folder, vocabulary=False, template=None, end=None, **generation):
    write_peft(folder, ranks={"blocks.0.attention.q": 4})
    config = {}
    if vocabulary:
        export_for_transformers(jaxllama.load_tokenizer(TINY), folder)
        config = json.loads((folder / "tokenizer_config.json").read_text())
    if template:
        (folder / "chat_template.jinja").write_text(template)
    if end:
        (folder / "tokenizer_config.json").write_text(json.dumps(config | {"eos_token": end}))
    if generation:
        (folder / "generation_config.json").write_text(json.dumps(generation))
    return folder


def request(source, **settings):
    return prepare(source, mesh="tensor=1", **settings).input_processor.request(
        HELLO, Options(), 0, 0
    )


def assert_is_the_adapters(got):
    tokenizer = jaxllama.load_tokenizer(TINY)
    before, after = got.prompt[: (at := got.prompt.index(UNK))], got.prompt[at + 1 :]
    assert (tokenizer.decode(before), tokenizer.decode(after)) == ("user: Hi", "bot:")
    assert got.end_ids[0] == UNK and 7 in got.end_ids
    assert got.options.temperature == 0.3


@pytest.mark.parametrize("vocabulary", [True, False], ids=["with its tokenizer", "without"])
@pytest.mark.parametrize("is_meta", [True, False], ids=["meta", "hf"])
def test_loading_takes_the_adapters(tmp_path, exported, is_meta, vocabulary):
    write(tmp_path, vocabulary, TEMPLATE, "<unk>", temperature=0.3, eos_token_id=[UNK, 7])
    assert_is_the_adapters(request(TINY if is_meta else exported, adapter=tmp_path))


@pytest.mark.parametrize("vocabulary", [True, False], ids=["with its tokenizer", "without"])
def test_merging_and_saving_keep_them(tmp_path, vocabulary):
    stated = {"temperature": 0.3, "eos_token_id": [UNK, 7]}
    adapter = write(tmp_path / "adapter", vocabulary, TEMPLATE, "<unk>", **stated)
    llm = load(adapter=adapter)
    llm.save_adapter(tmp_path / "again")
    assert_is_the_adapters(request(TINY, adapter=tmp_path / "again"))
    llm.set_adapter(tmp_path / "again")
    llm.save(tmp_path / "saved")
    for merged in (tmp_path / "saved", convert(TINY, tmp_path / "hf", adapter=adapter, to="hf")):
        assert_is_the_adapters(request(merged))


def test_saving_keeps_them_where_the_adapter_was_passed_as_the_tokenizer(tmp_path):
    stated = {"temperature": 0.3, "eos_token_id": [UNK, 7]}
    adapter = write(tmp_path / "adapter", True, TEMPLATE, "<unk>", **stated)
    llm = load(adapter=adapter, tokenizer=adapter)
    with llm.without_adapter():
        assert not llm.model.lora_weights()
    llm.save_adapter(tmp_path / "again")
    assert_is_the_adapters(request(TINY, adapter=tmp_path / "again"))


def test_a_run_that_would_replace_a_users_file_is_refused_before_a_step(tmp_path, monkeypatch):
    def stop(_):
        raise RuntimeError("reached")

    monkeypatch.setattr("jaxllama.training.loop._Run.train", stop)
    llm, run = load(adapter=write(tmp_path / "a", template=TEMPLATE)), tmp_path / "run"
    with pytest.raises(RuntimeError, match="reached"):
        llm.finetune([{"text": "a b"}], output=run)
    (run / "chat_template.jinja").write_text("mine")
    with pytest.raises(jaxllama.Error, match=r"would replace chat_template\.jinja"):
        llm.finetune([{"text": "a b"}], output=run, resume=True)


def test_what_the_adapter_leaves_unsaid_is_the_bases(tmp_path, exported):
    base = shutil.copytree(exported, tmp_path / "base")
    (base / "jaxllama_manifest.json").unlink()
    (base / "generation_config.json").write_text('{"do_sample": false, "top_k": 5}')
    plain = request(base)
    only_sampling = write(tmp_path / "a", temperature=0.3, eos_token_id=7)
    got = request(base, adapter=only_sampling)
    assert (got.prompt, got.end_ids) == (plain.prompt, (2, 7))
    assert (got.options.temperature, got.options.top_k) == (0.3, 5)

    (write(tmp_path / "b", True, end="<unk>") / "chat_template.jinja").unlink()
    got = request(base, adapter=tmp_path / "b")
    assert (got.prompt, got.end_ids) == (plain.prompt, (UNK, 2))
    own = write(tmp_path / "c", template=TEMPLATE)
    assert request(base, adapter=own, tokenizer=base).prompt == plain.prompt
    assert request(base, adapter=own).prompt != plain.prompt


def test_set_adapter_changes_none_of_them_without_a_word(tmp_path, exported):
    llm = load(exported)
    llm.set_adapter(write(tmp_path / "copy", vocabulary=True))  # as trainers save it
    llm.set_adapter(None)
    llm.set_adapter(write(tmp_path / "idle", use_cache=True, num_beams=1, repetition_penalty=1.0))
    llm.set_adapter(None)
    differing = {
        "chat template": write(tmp_path / "a", template=TEMPLATE),
        "end token": write(tmp_path / "b", True, end="<unk>"),
        "generation_config.json": write(tmp_path / "c", top_k=5),
    }
    for what, folder in differing.items():
        with pytest.raises(jaxllama.Error, match=f"another {what} .* again with adapter="):
            llm.set_adapter(folder)
        own = load(exported, adapter=folder)
        own.set_adapter(folder)
        for other in (None, tmp_path / "copy"):
            with pytest.raises(jaxllama.Error, match=f"another {what} "):
                own.set_adapter(other)
    assert not llm.model.lora_weights()
