"""`jaxllama ngrams`, and `jaxllama generate --n_drafts`, called in this process."""

import gzip
import io
import json
import shutil
from pathlib import Path

import pytest
from support import REFERENCE, ROOT, TINY, load, run_command

from jaxllama import NGrams
from jaxllama.loading import Prepared

FIXTURE = ROOT / "tests" / "data" / "ngrams-v1"
STORE = FIXTURE.with_name("ngrams-v2") / "corpus.ngrams"
TEXT = (FIXTURE / "corpus.txt").read_text(encoding="utf-8")
LINES = TEXT.splitlines()
JSONL = "".join(json.dumps({"id": 1, "text": line}, ensure_ascii=False) + "\n" for line in LINES)
MODEL = [f"--model={TINY}", "--mesh=tensor=1", "--dtype=float32", "--max_seq_len=256"]


def public_fields(draft):
    return {name: getattr(draft, name) for name in ("text", "tokens", "score", "perplexity")}


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, stdin="", status=0):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        code, out, err = run_command(capsys, *arguments)
        assert code == status, err
        return out, err

    return run


@pytest.fixture
def build(run):
    return lambda *flags, **how: run("ngrams", f"--model={TINY}", "--output=out", *flags, **how)[1]


@pytest.fixture(scope="module")
def llm():
    return load(max_batch_size=1)


@pytest.mark.parametrize(
    ("name", "text"), [("a.txt", TEXT), ("A.JSONL", JSONL)], ids=["txt", "json"]
)
@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: f"\ufeff{text}".encode("utf-16-be"),
        lambda text: gzip.compress(text.encode("utf-16")),
        lambda text: text.replace("\n", " \n\t\n ").rstrip().encode(),
        lambda text: text.replace("\n", "\n\ufeff").encode() + b"\x1a",
    ],
)
def test_a_corpus_gives_the_same_store_however_it_was_saved(build, name, text, save):
    Path(name).write_bytes(save(text))
    build(f"--input={name}")
    assert Path("out").read_bytes() == STORE.read_bytes()


def test_folders_and_repeated_inputs_count_each_file_once(build):
    Path("corpus/deep").mkdir(parents=True)
    Path("corpus/a.txt.gz").write_bytes(gzip.compress("\n".join(LINES[:2]).encode()))
    Path("corpus/deep/b.jsonl").write_text(json.dumps({"text": LINES[2]}) + '\n{"text": " "}')
    Path("corpus/deep/loop").symlink_to("..")
    Path("corpus/._a.txt").write_bytes(b"\0\5\x16\7")
    Path("corpus/README.md").write_text("Not a document.")
    Path("c.txt").write_text("\n".join(LINES[3:]), encoding="utf-8")
    err = build("--input=corpus", "--input=c.txt", "--input=corpus/deep/b.jsonl")
    assert Path("out").read_bytes() == STORE.read_bytes()
    assert "README.md" in err
    assert "100%" in err
    assert f"{len(LINES)} documents" in err


def test_only_the_tokenizer_is_needed_and_a_store_is_replaced_on_request(build):
    Path("model").mkdir()
    shutil.copy(TINY / "tokenizer.model", "model")
    flags = ["--model=model", f"--input={FIXTURE}"]
    build(*flags)
    assert "--overwrite" in build(*flags, "--max_order=3", status=1)
    assert NGrams.load("out").max_order == 6
    build(*flags, "--max_order=3", "--overwrite")
    assert NGrams.load("out").max_order == 3


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.txt", b" \r\n\r\n", "corpus is empty"),
        ("a.txt", b"fine\ncaf\xe9\n", "a.txt, line 2: not UTF-8"),
        ("a.txt", b"fine\nzero\0byte\n", "a.txt, line 2: not UTF-8"),
        ("a.txt", TEXT.encode("utf-16")[:-1], "not UTF-8 text, nor UTF-16"),
        ("a.txt", TEXT.encode("utf-16-le"), "line 1: not UTF-8"),
        ("a.txt.gz", gzip.compress(TEXT.encode(), mtime=0)[:-20], "truncated"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "b', "a.jsonl, line 2: not JSON"),
        ("a.jsonl", b'{"content": "a"}', 'line 1: expected {"text"'),
        ("a.jsonl", b'{"text": null}', 'line 1: expected {"text"'),
        ("a.jsonl", b'{"text": "\\ud83d"}', "line 1: the text holds half"),
        ("a.csv", b"a,b", "not a .txt"),
    ],
)
def test_a_bad_corpus_is_refused_before_any_is_tokenized(build, name, data, message):
    Path(name).write_bytes(data)
    good = [] if "empty" in message else [f"--input={FIXTURE}"]
    err = build(*good, f"--input={name}", status=1)
    assert message in err
    assert "Tokenizing" not in err
    assert [path.name for path in Path().iterdir()] == [name]


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--input=missing", "missing does not exist"),
        ("--model=", "--model is required"),
        ("--output=", "--output is required"),
        ("--output=a.txt", "not an n-gram store"),
        ("--output=missing/out", "Cannot write in"),
        ("--max_order=9", "--max_order must be"),
    ],
)
def test_bad_flags_of_ngrams(build, flag, message):
    Path("a.txt").write_text("mine")
    err = build("--input=a.txt", "--overwrite", flag, status=1)
    assert message in err
    assert "Tokenizing" not in err
    assert Path("a.txt").read_text() == "mine"


def test_drafts_are_printed_one_to_a_line_with_their_own_defaults(run, llm):
    out, err = run("generate", *MODEL, "--n_drafts=3", stdin="The cat\n")
    drafts = llm.superpose("The cat")
    expected = drafts.alive + drafts.finished
    assert out.count("(finished)\n") == len(drafts.finished) > 0
    lines = out.replace("  (finished)\n", "\n").split("\n")[:-1]
    scores, texts = zip(*(line.split(maxsplit=1) for line in lines), strict=True)
    assert list(map(json.loads, texts)) == [draft.text for draft in expected]
    assert list(map(float, scores)) == pytest.approx([d.score for d in expected], abs=0.005)
    assert "n-gram look-ups" in err


@pytest.mark.parametrize(
    "options",
    [{"temperature": 0.8, "alpha": 0.2, "max_gen_len": 4}, {"smoothing": None}],
    ids=str,
)
def test_json_equals_the_python_call(run, llm, options):
    flags = [f"--{name}={str(value).lower()}" for name, value in options.items()]
    out, _ = run("generate", *MODEL, f"--ngrams={STORE}", "--prompt=The cat", "--json", *flags)
    expected = llm.superpose("The cat", ngrams=NGrams.load(STORE), **options)
    assert json.loads(out)["alive"] == [public_fields(draft) for draft in expected.alive]


def test_a_file_of_prompts_can_be_resumed(run, llm):
    lines = [{"prompt": "The cat", "id": 7}, {"prompt": "A dog", "max_gen_len": 2}]
    Path("in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    flags = ["generate", *MODEL, "--max_batch_size=1", "--prompts_file=in.jsonl", "--output_file=o"]
    run(*flags, "--n_drafts=3")
    first, second = Path("o").read_text().splitlines()
    assert json.loads(first)["meta"] == {"id": 7}
    expected = llm.superpose("A dog", max_gen_len=2).alive
    assert json.loads(second)["alive"] == [public_fields(draft) for draft in expected]

    Path("o").write_text(f"{first}\n{second[:30]}")
    assert "another kind of decoding" in run(*flags, "--resume", status=1)[1]
    assert "1 of 2" in run(*flags, "--n_drafts=3", "--resume")[1]
    assert Path("o").read_text().splitlines() == [first, second]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--n_drafts=0", "n_drafts must be"),
        ("--n_drafts=3 --temperature=0", "above 0"),
        ("--n_drafts=3 --max_gen_len=ten", "max_gen_len must be"),
        ("--smoothing=geom", "needs ngrams"),
        ("--alpha=0.3", "alpha has no effect without ngrams"),
        ("--n_drafts=3 --top_p=0.95", "--top_p does not apply"),
        ("--n_drafts=3 --stop=.", "--stop does not apply"),
        ("--n_drafts=3 --num_samples=2", "--num_samples does not apply"),
        ("--n_drafts=3 --nouse_cache", "--use_cache does not apply"),
        ("--n_drafts=3 --draft=lookup", "--draft does not apply"),
        ("--n_drafts=3 --prompts_file=seed.jsonl", "line 1: seed does not apply"),
        ("--n_drafts=3 --prompts_file=alpha.jsonl", "line 1: alpha holds for a whole call"),
        ("--ngrams=missing", "Cannot read missing"),
        ("--ngrams=cut", "truncated"),
        ("--ngrams=whole --model=olmo", "another tokenizer"),
    ],
)
def test_bad_flags_are_refused_before_the_weights_load(run, monkeypatch, flags, message):
    monkeypatch.delattr(Prepared, "start")
    Path("cut").write_bytes(STORE.read_bytes()[:-9])
    Path("whole").symlink_to(STORE)
    Path("olmo").symlink_to(REFERENCE / "olmo-tied")
    for name in ("seed", "alpha"):
        Path(f"{name}.jsonl").write_text(json.dumps({"prompt": "a", name: 1}))
    assert message in run("generate", *MODEL, *flags.split(), stdin="a", status=1)[1]
