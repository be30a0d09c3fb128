"""The `generate` and `chat` commands, called in this process."""

import csv
import io
import json
import math
import shutil

import pytest
from support import TINY, load, run_command

MODEL = [f"--model={TINY}", "--mesh=tensor=1", "--dtype=float32", "--max_seq_len=256"]
SHORT = ["--max_gen_len=6", "--ignore_eos", "--seed=3"]
OPTIONS = {"max_gen_len": 6, "ignore_eos": True, "seed": 3}


@pytest.fixture(scope="module")
def llm():
    return load()


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def run(*flags, command="generate", stdin="", status=0):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        code, out, err = run_command(capsys, command, *MODEL, *SHORT, *flags)
        assert code == status, err
        return out, err

    return run


def records(text):
    return [json.loads(line) for line in text.splitlines()]


def test_text_goes_to_stdout_and_the_rest_to_stderr(run, llm):
    out, err = run("--prompt=The cat")
    assert out == llm.generate("The cat", **OPTIONS).text + "\n"
    assert f"{llm.config.n_params:,} parameters" in err
    assert "tensor=1" in err
    assert "tokens/s" in err
    assert run(stdin="The cat\r\n")[0] == out


def test_json_and_num_samples_equal_the_python_call(run, llm):
    got = records(run("--prompt=a", "--prompt=b c", "--num_samples=2", "--json")[0])
    expected = llm.generate(["a", "a", "b c", "b c"], **OPTIONS)
    assert [(r["index"], r["sample"]) for r in got] == [(0, 0), (0, 1), (1, 0), (1, 1)]
    for field in ("text", "tokens", "prompt_tokens", "logprobs", "seed", "finish_reason"):
        assert [r[field] for r in got] == [getattr(done, field) for done in expected]


@pytest.mark.parametrize(
    ("flag", "text"),
    [
        ("--chat", "[INST] Hi [/INST]"),
        ("--system=Be brief", "[INST] <<SYS>>\nBe brief\n<</SYS>>\n\nHi [/INST]"),
    ],
)
def test_chat_flags_wrap_the_prompt(run, llm, flag, text):
    (record,) = records(run("--prompt=Hi", "--json", flag)[0])
    assert record["prompt_tokens"] == llm.tokenizer.encode(text)


def test_random_weights_without_a_tokenizer_take_and_give_ids(run, tmp_path):
    params = json.loads((TINY / "params.json").read_text()) | {"vocab_size": 512}
    (tmp_path / "bare").mkdir()
    (tmp_path / "bare" / "params.json").write_text(json.dumps(params))
    flags = ["--model=bare", "--random_weights"]
    (record,) = records(run(*flags, "--prompt=[1, 2, 3]", "--json")[0])
    assert (record["prompt_tokens"], len(record["tokens"])) == ([1, 2, 3], 6)
    assert run(*flags, "--prompt=1 2 3")[0].split() == list(map(str, record["tokens"]))
    assert "no tokenizer" in run(*flags, "--prompt=words", status=1)[1]


def test_a_cut_by_the_context_is_a_warning(run):
    _, err = run("--prompt=" + "a " * 100, "--max_gen_len=none")
    assert "Warning: The output was cut short" in err


def test_a_file_of_prompts_with_options_and_meta(run, llm, tmp_path):
    own = [{"prompt": "a", "max_gen_len": 9}, {"messages": [{"role": "user", "content": "b"}]}]
    lines = [json.dumps({"id": f"n{i}", **line}) for i, line in enumerate(own)]
    (tmp_path / "in.jsonl").write_text("\n\n".join(lines))
    flags, output = ["--prompts_file=in.jsonl", "--output_file=out.jsonl"], tmp_path / "out.jsonl"
    out, err = run(*flags)
    assert not out
    assert "2/2" in err
    first, second = llm.generate(own, **OPTIONS)
    assert [(r["index"], r["meta"], r["tokens"]) for r in records(output.read_text())] == [
        (1, {"id": "n1"}, second.tokens),
        (0, {"id": "n0"}, first.tokens),
    ]

    written = output.read_text()
    assert "--resume" in run(*flags, status=1)[1]
    assert "another seed" in run(*flags, "--resume", "--seed=4", status=1)[1]
    assert "none of these prompts" in run(*flags, "--resume", "--system=x", status=1)[1]
    assert "2 of 2" in run(*flags, "--resume")[1]
    assert output.read_text() == written

    output.write_text(written[:-20])
    assert "1 of 2" in run(*flags, "--resume")[1]
    assert [r["tokens"] for r in records(output.read_text())] == [second.tokens, first.tokens]
    run("--prompt=c", "--output_file=out.jsonl", "--overwrite")
    assert len(records(output.read_text())) == 1


def test_a_line_as_a_table_exports_it(run, tmp_path):
    line = {"prompt": "a", "max_gen_len": None, "stop": None, "temperature": None}
    line |= {"max_length": 12.0, "x": math.nan, "y": [-math.inf, 1.5]}
    unlimited = line | {"max_gen_len": "none"}
    (tmp_path / "in.jsonl").write_text(f"{json.dumps(line)}\n{json.dumps(unlimited)}")
    out, _ = run("--prompts_file=in.jsonl", "--max_gen_len=3")
    first, second = records(out)
    assert (len(first["tokens"]), len(second["prompt_tokens"] + second["tokens"])) == (3, 12)
    assert records(out)[0]["meta"] == {"x": None, "y": [None, 1.5]}


def test_too_many_results_are_refused_before_the_model_is_opened(run, tmp_path):
    (tmp_path / "in.txt").write_text("a\n" * 101)
    _, err = run("--prompts_file=in.txt", "--num_samples=100000", "--model=./absent", status=1)
    assert "over the limit of 10,000,000 results" in err


def test_control_characters_are_text_on_a_terminal(run, monkeypatch):
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    shown = run("--prompt=a", "--prompt=b")[0]
    assert ("\x1f" in shown, "\\x1f" in shown) == (False, True)


@pytest.mark.parametrize("text", ["my notes\n", "my notes", '{"prompt": "a"}\n', "null\n"])
def test_resume_leaves_a_file_of_something_else_alone(run, tmp_path, text):
    (tmp_path / "out").write_text(text)
    assert (
        "line 1 is not a result" in run("--prompt=a", "--output_file=out", "--resume", status=1)[1]
    )
    assert (tmp_path / "out").read_text() == text


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"prompt": "a"', "not JSON"),
        ('["a"]', "expected"),
        ('{"prompt": [1, 600]}', "outside the vocabulary"),
        ('{"prompt": "a", "temprature": 0}', "Use temperature"),
        ('{"prompt": "a", "max_tokens": 5}', "Use max_gen_len"),
        ('{"prompt": "Translate:", "input": "cat"}', "'input' would be left out"),
        ('{"prompt": [[1, [2]], 3]}', "must be an integer"),
        ('{"prompt": "a", "top_p": 2}', "top_p must"),
        (json.dumps({"prompt": "a " * 300}), "Shorten it"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_line_is_reported_by_number_before_loading(run, tmp_path, line, message):
    (tmp_path / "in.jsonl").write_text(f'{{"prompt": "fine"}}\n\n{line}\n')
    _, err = run("--prompts_file=in.jsonl", "--output_file=out.jsonl", status=1)
    assert err.startswith("Error: in.jsonl, line 3: ")
    assert message in err
    assert not (tmp_path / "out.jsonl").exists()


@pytest.mark.parametrize(
    ("flag", "status", "message"),
    [
        ("--model=./absent", 1, "absent"),
        ("--mesh=tensor=16", 1, "16 devices"),
        ("--top_p=2", 1, "top_p"),
        ("--max_gen_len=many", 1, "max_gen_len"),
        ("--num_samples=0", 1, "num_samples"),
        ("--num_samples=1000000000", 1, "limit of 100,000"),
        ("--max_seq_len=1", 1, "Shorten"),
        ("--resume", 1, "--output_file"),
        ("--top_logprobs=2", 1, "--json"),
        ("--output_file=absent/out", 1, "Cannot write"),
        ("--temprature=1", 2, "temperature"),
        ("stray", 2, "--name=value"),
    ],
)
def test_a_mistake_gets_one_line(run, flag, status, message):
    out, err = run("--prompt=a", flag, status=status)
    assert (out, len(err.splitlines())) == ("", 1)
    assert message in err


@pytest.mark.parametrize("name", ["consolidated.01.pth", "tokenizer.model"])
@pytest.mark.parametrize("damage", ["missing", "truncated"])
def test_a_damaged_model_gets_one_line(run, tmp_path, name, damage):
    path = shutil.copytree(TINY, tmp_path / "model") / name
    data = path.read_bytes()
    path.unlink()
    if damage == "truncated":
        path.write_bytes(data[: len(data) // 2])
    _, err = run("--prompt=a", "--ckpt_dir=model", status=1)
    assert len(err.splitlines()) == 1
    assert name in err


def test_chat_keeps_the_conversation_and_its_cache(run, llm):
    turns, replies = [{"role": "system", "content": "Be brief"}], []
    for question in ("Who is there?", "And why?"):
        turns.append({"role": "user", "content": question})
        replies.append(llm.chat(turns, **OPTIONS).text)
        turns.append({"role": "assistant", "content": replies[-1]})
    lines = "Who is there?\nAnd why?\n/reset\nWho is there?\n"
    out, err = run("--system=Be brief", command="chat", stdin=lines)
    assert out == "".join(reply + "\n" for reply in (*replies, replies[0]))
    assert ["from the cache" in line for line in err.splitlines()[1:]] == [False, True, True]


def test_chat_says_what_it_drops(run):
    _, err = run(command="chat", stdin="".join(f"Turn {i}" + " a" * 70 + "\n" for i in range(3)))
    assert "is full: dropping 'Turn 0 a" in err
    assert "'Turn 1" not in err


def test_constraints_and_biases_come_from_flags_lines_and_tables(run, llm, tmp_path):
    own = [
        {"choices": ["yes, sir", "no"]},
        {"regex": " [a-c]{3}"},
        {"json_schema": {"enum": [1, "a"]}},
        {"grammar": 'start: "x" | "y"'},
        {"logit_bias": {"300": 50}, "frequency_penalty": 20, "min_gen_len": 2},
    ]
    common = {"prompt": "a", "seed": 3, "ignore_eos": False, "max_gen_len": 12}
    expected = [done.text for done in llm.generate([common | line for line in own])]
    assert expected[0] in ("yes, sir", "no")
    cells = [{k: v if isinstance(v, str) else json.dumps(v) for k, v in o.items()} for o in own]
    with (tmp_path / "in.csv").open("w") as file:
        table = csv.DictWriter(file, [*common, *(key for line in own for key in line)])
        table.writeheader()
        table.writerows(common | line for line in cells)
    (tmp_path / "in.jsonl").write_text("\n".join(json.dumps(common | line) for line in own))
    for name in ("in.csv", "in.jsonl"):
        out, _ = run(f"--prompts_file={name}")
        assert [r["text"] for r in records(out)] == expected
    cells[0] = {"choices": '"yes, sir",no'}
    for line, text in zip(cells, expected, strict=True):
        flags = [f"--{key}={value}" for key, value in line.items()]
        assert run("--prompt=a", "--noignore_eos", "--max_gen_len=12", *flags)[0] == text + "\n"
    assert "--json_schema must be JSON" in run("--prompt=a", "--json_schema=x.json", status=1)[1]


def test_a_forced_call_is_written_and_other_tools_do_not_resume(run, tmp_path):
    def flags(name):
        tools = json.dumps([{"type": "function", "function": {"name": name}}])
        asked = ["--prompt=a", "--chat", "--noignore_eos", "--max_gen_len=60"]
        return *asked, f"--tools={tools}", "--tool_choice=required", "--output_file=out.jsonl"

    run(*flags("now"))
    (record,) = records((tmp_path / "out.jsonl").read_text())
    assert (record["text"], record["tool_calls"]) == ("", [{"name": "now", "arguments": {}}])
    assert "1 of 1" in run(*flags("now"), "--resume")[1]
    assert "differs in tools" in run(*flags("then"), "--resume", status=1)[1]
