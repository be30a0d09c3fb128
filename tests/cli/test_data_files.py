"""JSON arrays and tables give the records of their JSON Lines twins, or an error by line."""

import csv
import io
import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import jaxllama
from jaxllama.cli.prompts_file import EXAMPLE_COLUMNS, PROMPT_COLUMNS, read_prompts
from jaxllama.data import data_files
from jaxllama.superposed.ngrams import corpus

TURNS = [{"role": "user", "content": "Hi"}]
TWO = [{"id": "007", "prompt": "a, b"}, {"id": "8", "prompt": "c"}]
quick = settings(max_examples=100, suppress_health_check=list(HealthCheck))


@pytest.fixture
def read(tmp_path):
    def read(name, text, encoding="utf-8", columns=PROMPT_COLUMNS):
        (tmp_path / name).write_bytes(text.encode(encoding))
        placed = data_files.read_records(tmp_path / name, "prompt", "prompt", columns)
        return [record for _, record in placed]

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("in.json", json.dumps(TWO, indent=2)),
        ("in.json", "\n".join(map(json.dumps, TWO))),
        ("in.jsonl", json.dumps(TWO)),
        ("in.jsonl", "\n" + json.dumps(TWO, indent=2).replace("\n", "\r\n")),
        ("in.jsonl", "\n".join(json.dumps(record, indent=2) for record in TWO)),
        ("in.ndjson", "\n".join(map(json.dumps, TWO))),
        ("in.csv", 'id,prompt\r\n007,"a, b"\r\n8,c\r\n'),
        ("in.CSV", "id;prompt\r007;a, b\r8;c\x1a"),
        ("in.csv", "sep=:\nid:prompt\n007:a, b\n8:c"),
        ("in.csv", "id\tprompt\n007\ta, b\n8\tc"),
        ("in.csv", 'id, Prompt\n007, "a, b"\n8, c'),
        ("in.csv", ";;\n\nid;prompt;;\n007;a, b;;\n;;;\n \n8;c\n;;;\n"),
        ("in.csv", 'id,prompt,seed\n007,"a, b"\n8,c, ,,'),
        ("in.tsv", 'id\t PROMPT \n007\ta, b\n"8"\t"c"\n'),
    ],
)
def test_a_file_is_read_like_its_twin(read, name, text, encoding):
    assert read(name, text, encoding) == TWO


def test_an_array_of_strings_and_a_lone_object(read):
    assert read("in.json", '["a", "b"]') == [{"prompt": "a"}, {"prompt": "b"}]
    assert read("in.json", json.dumps(TWO[0], indent=2)) == TWO[:1]


def test_joined_tables_follow_each_header_and_say_so(read):
    with pytest.warns(UserWarning, match="line 3 repeats the header"):
        assert read("in.csv", 'id,prompt\n007,"a, b"\n\ufeff"prompt",id\nc,8\n') == TWO


@pytest.mark.parametrize("text", ["12", "[1, 2]", "TRUE", "null", " a ", "a" * 200_000], ids=len)
def test_a_cell_of_text_is_always_text(read, text):
    assert read("in.tsv", f"prompt\n{text}") == [{"prompt": text}]
    got = read("in.tsv", f"completion\tseed\n{text}\tx", columns=EXAMPLE_COLUMNS)
    assert got == [{"completion": text, "seed": "x"}]


@pytest.mark.parametrize(
    ("column", "cell", "value"),
    [
        ("temperature", "0,7", 0.7),
        ("temperature", "1.000", 1.0),
        ("min_p", "1E-05", 1e-5),
        ("Max gen len", " 20.0", 20),
        ("max_gen_len", "none", None),
        ("seed", "18446744073709551615", 2**64 - 1),
        ("ignore_eos", "TRUE", True),
        ("ignore_eos", "False", False),
        ("stop", "[INST]", "[INST]"),
        ("stop", "5", "5"),
        ("stop", r'["\n", "."]', ["\n", "."]),
        ("stop_token_ids", "[2, 5]", [2, 5]),
        ("stop_token_ids", "2", 2),
        ("messages", json.dumps(TURNS), TURNS),
    ],
)
def test_an_options_cell_has_its_type(read, column, cell, value):
    (record,) = read("in.tsv", f"{column}\n{cell}")
    assert repr(record) == repr({column.lower().replace(" ", "_"): value})


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("in.csv", "Hello\nWorld", "line 1: the first row must name the columns"),
        ("in.csv", "My prompts\n\nid,prompt\n1,a", "line 1: .*remove the rows above"),
        ("in.csv", "prompt,Prompt\na,b", "line 1: two columns are named 'prompt'"),
        ("in.csv", 'prompt\n"a\nb"\nHello, you', "line 4: cell 2, ' you', has no column name"),
        ("in.csv", "prompt\nDear Sir,", "line 2: cell 2"),
        ("in.csv", "id,prompt,,\n1,Hello, you,", "line 2: cell 3"),
        ("in.csv", 'sep=,\nprompt\na\n"b\nc\n', "line 4: a cell begins with a quote"),
        ("in.tsv", 'prompt\n"Hi," she said', "line 2: a cell begins with a quote"),
        ("in.csv", "prompt\n", "holds no prompt"),
        ("in.csv", "prompt;max_gen_len\na;1.000", "line 2: max_gen_len is '1.000'"),
        ("in.csv", "prompt;seed\na;1.23457E+11", "line 2: seed .* plain digits"),
        ("in.csv", "prompt;temperature\na;1,000", "line 2: temperature"),
        ("in.csv", "prompt;top_p\na;95%", "line 2: top_p"),
        ("in.csv", "prompt;ignore_eos\na;WAHR", "line 2: .*TRUE or FALSE"),
        ("in.csv", "prompt;stop\na;\\n", "line 2: stop .*JSON list"),
        ("in.csv", "prompt;stop\na; ", "line 2: stop .*JSON list"),
        ("in.csv", "prompt;stop\na;['x']", "line 2: stop .*double quotes"),
        ("in.tsv", f"messages\n{TURNS}", "line 2: messages .*double quotes"),
        ("in.tsv", 'messages\n[{"role": 1, "role": 2}]', "line 2: 'role' is given twice"),
        ("in.json", '[\n{"prompt": "a"},\n]', "not JSON .* at line 3,"),
        ("in.json", '["a"]\n["b"]', "not JSON .* at line 2,"),
        ("in.jsonl", '{"prompt": "a"}\n{"prompt": "b"\n{"prompt": "c"}', "line 2: not JSON"),
        ("in.jsonl", '{"prompt": "a"},\n{"prompt": "b"}', "line 1: not JSON"),
        ("in.json", '["a", {"x": {"y": 1, "y": 2}}]', "item 2: 'y' is given twice"),
        ("in.json", "[]", "holds no prompt"),
    ],
)
def test_what_is_broken_or_ambiguous_is_refused_by_line(read, name, text, message):
    with pytest.raises(jaxllama.Error, match=message):
        read(name, text)


@pytest.mark.parametrize("depth", [200, 5000])
@pytest.mark.parametrize("name", ["in.json", "in.jsonl", "in.tsv"])
def test_deep_nesting_gets_one_error(read, name, depth):
    nested = "[" * depth + "]" * depth
    with pytest.raises(jaxllama.Error, match=r"100 levels|nested too deep|recursion depth"):
        read(name, f"messages\n{nested}" if name == "in.tsv" else f'{{"messages": {nested}}}')


def test_a_huge_file_is_refused_unread(tmp_path):
    with (tmp_path / "in.txt").open("wb") as file:
        file.truncate(data_files.MOST_BYTES + 1)
    with pytest.raises(jaxllama.Error, match="limit of 4 GiB"):
        data_files.read_records(tmp_path / "in.txt", "prompt", "prompt", PROMPT_COLUMNS)


def test_a_file_that_never_ends_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(data_files, "MOST_BYTES", 2**21)
    (tmp_path / "in.txt").symlink_to("/dev/zero")
    with pytest.raises(jaxllama.Error, match="over the limit"):
        data_files.read_records(tmp_path / "in.txt", "prompt", "prompt", PROMPT_COLUMNS)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize(
    ("name", "start", "record", "between", "end"),
    [
        ("in.txt", "\n", "a", "\r \r", ""),
        ("in.jsonl", "", '{"prompt": "a"}', "\n", ""),
        ("in.jsonl", "", '{\n"prompt": {}\n}', "\n", ""),
        ("in.json", "[", '{"prompt": "a,b"}', ",", "]"),
        ("in.csv", "id;prompt\n;\n", '1;"a\nb"', "\n", "\n"),
    ],
)
def test_too_many_records_are_refused_before_any_is_built(
    read, monkeypatch, encoding, name, start, record, between, end
):
    monkeypatch.setattr(data_files, "MOST_RECORDS", 2)
    assert len(read(name, start + between.join([record] * 2) + end, encoding)) == 2
    for builder in (
        "data.data_files.read_lines",
        "data.data_files._record",
        "utils.strict_json.marking_repeats",
    ):
        monkeypatch.setattr(f"jaxllama.{builder}", lambda *_: pytest.fail("A record was built."))
    with pytest.raises(jaxllama.Error, match="limit of 2 records"):
        read(name, start + between.join([record] * 3) + end, encoding)


def test_too_many_records_are_refused_however_they_are_laid_out(read, monkeypatch):
    monkeypatch.setattr(data_files, "MOST_RECORDS", 2)
    with pytest.raises(jaxllama.Error, match="limit of 2 records"):
        read("in.jsonl", ' {"prompt": "a"}' * 3)


@quick
@given(
    rows=st.lists(
        st.tuples(*[st.text(",;\t|\"' \n\\a1é🦙\u2028").filter(str.strip)] * 2), min_size=1
    ),
    separator=st.sampled_from(",;\t|"),
    end=st.sampled_from(["\n", "\r\n"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_any_table_that_is_written_reads_back(read, rows, separator, end, quoting):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, lineterminator=end, quoting=quoting)
    writer.writerows([("note", "prompt"), *rows])
    try:
        assert read("in.csv", text.getvalue()) == [{"note": a, "prompt": b} for a, b in rows]
    except jaxllama.Error as e:
        assert (separator, "as if a stray quote" in str(e)) == ("\t", True)


PIECES = ["prompt", "seed", "stop", "messages", "sep=", *',;\t"\n\r[]{}: 1\\\0\ufeff']


@quick
@given(
    name=st.sampled_from(["in.csv", "in.tsv", "in.json", "in.jsonl"]),
    start=st.sampled_from(["", "prompt,stop,seed\n", '{"prompt": ']),
    pieces=st.lists(st.sampled_from(PIECES)),
)
@pytest.mark.filterwarnings("ignore:.*repeats the header")
def test_any_text_is_read_or_gets_one_line(read, name, start, pieces):
    try:
        assert read(name, start + "".join(pieces))
    except jaxllama.Error as e:
        assert name in str(e)
        assert "\n" not in str(e)


@pytest.mark.parametrize(
    ("name", "text", "doubt"),
    [
        ("in.csv", "prompt,category\nHello, world\n", "line 2: category begins with a space"),
        ("in.tsv", 'prompt\tid\n"Hello\t1\nfoo"\t2\n', "line 2: .* a stray quote"),
        ("in.csv", "prompt,tag\nHi,a\nHello, you\nBye\n", "line 3: tag begins with a space"),
    ],
)
def test_a_row_that_looks_cut_or_joined_is_refused(read, name, text, doubt):
    with pytest.raises(jaxllama.Error, match=doubt):
        read(name, text)


@pytest.mark.parametrize(
    ("name", "text", "last"),
    [
        ("in.csv", 'prompt,tag\nHello," you"\n', {"prompt": "Hello", "tag": " you"}),
        ("in.csv", "prompt,tag\nHi,\nHello, you\n", {"prompt": "Hello", "tag": " you"}),
        ("in.tsv", 'prompt\tid\n"if a:\n\tb\n"\t1\n', {"prompt": "if a:\n\tb\n", "id": "1"}),
    ],
)
def test_such_a_row_is_read_where_the_table_leaves_no_doubt(read, name, text, last):
    assert read(name, text)[-1] == last


def test_a_stop_that_may_mean_none_is_refused(read):
    with pytest.raises(jaxllama.Error, match="line 2: stop is 'NULL'"):
        read("in.csv", "prompt,stop\na,NULL\n")


def test_a_gap_in_an_options_column_is_no_option(tmp_path):
    (tmp_path / "in.jsonl").write_text('{"prompt": "a", "temperature": NaN, "stop": "", "seed": 0}')
    (entry,) = read_prompts(tmp_path / "in.jsonl")
    assert entry.prompt == {"prompt": "a", "seed": 0}


@pytest.mark.parametrize("indent", [None, 2])
def test_a_corpus_may_be_an_array_too(tmp_path, monkeypatch, indent):
    (path := tmp_path / "a.jsonl").write_text(json.dumps([{"text": "a"}] * 2, indent=indent))
    assert list(corpus.read_documents(path)) == ["a", "a"]
    monkeypatch.setattr(corpus, "MAX_LINE_BYTES", 20)
    too_long = "one JSON array, and over the limit" if indent else "line 1 is over the limit"
    with pytest.raises(jaxllama.Error, match=too_long):
        list(corpus.read_documents(path))
