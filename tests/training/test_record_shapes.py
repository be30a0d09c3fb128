"""Each key that could change an example or a prompt is honoured or refused by name."""

import csv
import json
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import REFERENCE, TINY, run_command

import jaxllama
from jaxllama.cli.prompts_file import EXAMPLE_COLUMNS
from jaxllama.data.data_files import read_records
from jaxllama.data.dataset_formats import as_example, as_prompt
from jaxllama.loading import prepare
from jaxllama.training import examples


def turns(**texts):
    return [{"role": role, "content": text} for role, text in texts.items()]


CHAT = turns(user="Q", assistant="A")
WITH_SYSTEM = turns(system="S", user="Q", assistant="A")
SHAREGPT = [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]
TEXT, PAIR = {"text": "Is it yes or no?"}, {"prompt": "Translate", "completion": "chat"}
PREFERENCE, WORSE = {"prompt": "Q", "chosen": "A", "rejected": "B"}, turns(user="Q", assistant="B")


@pytest.mark.parametrize(
    ("record", "messages"),
    [
        ({"messages": CHAT, "system": "S"}, WITH_SYSTEM),
        ({"messages": WITH_SYSTEM, "system": "S"}, WITH_SYSTEM),
        ({"messages": CHAT, "prompt": "Q", "system": "", "tools": [], "text": math.nan}, CHAT),
        ({"conversations": SHAREGPT, "id": 3}, CHAT),
        ({"conversations": CHAT, "system_prompt": "S"}, WITH_SYSTEM),
        ({"conversations": [{"from": "system", "value": "S"}, *SHAREGPT]}, WITH_SYSTEM),
        ({"instruction": "Q", "input": "", "output": "A"}, CHAT),
        ({"instruction": "Q", "input": "I", "output": "A"}, turns(user="Q\n\nI", assistant="A")),
        ({"instruction": "Q", "context": None, "response": "A", "system": "S"}, WITH_SYSTEM),
        ({"instruction": "Q", "output": "A", "history": [["Q", "A"]]}, CHAT * 2),
    ],
)
def test_other_shapes_become_messages(record, messages):
    assert as_example(record) == {"messages": messages}


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": CHAT[:1], "chosen": CHAT[1:], "rejected": WORSE[1:]},
        {"chosen": np.array(CHAT), "rejected": [turn | {"name": None} for turn in WORSE]},
        {"prompt": "Q", "chosen": CHAT, "rejected": WORSE, "messages": CHAT, "score_chosen": 8},
        {"prompt": CHAT[:1], "chosen": CHAT, "rejected": WORSE},
        {"prompt": "Q", "chosen": CHAT[1:], "rejected": WORSE[1:]},
        PREFERENCE | {"prompt": CHAT[:1]},
        PREFERENCE | {"system": ""},
        {"instruction": "Q", "input": "", "chosen": "A", "rejected": "B"},
        {"conversations": SHAREGPT[:1], "chosen": SHAREGPT[1], "rejected": WORSE[1]},
    ],
)
def test_each_form_of_a_pair_becomes_two_conversations(record):
    assert as_example(record) == {"chosen": {"messages": CHAT}, "rejected": {"messages": WORSE}}
    both = as_example(record | {"system": "S", "tools": json.dumps([LOOK])}).values()
    assert [(side["messages"][:2], side["tools"]) for side in both] == [
        (WITH_SYSTEM[:2], TOOLS)
    ] * 2


PLACES = {"at": {"type": "string"}, "near": {"type": ["string", "null"], "default": None}}
LOOK = {"name": "look", "parameters": {"type": "object", "properties": PLACES}}
TOOLS, CALL = (
    [{"type": "function", "function": LOOK}],
    {"name": "look", "arguments": {"near": None}},
)
CALLING = [CHAT[0], {"role": "assistant", "content": "", "tool_calls": [CALL]}, *turns(tool="7")]


def test_tools_and_calls_are_read_as_data_sets_store_them():
    wanted = {"messages": CALLING, "tools": TOOLS}
    speakers = {"human": "Q", "function_call": json.dumps(CALL), "observation": "7"}
    sharegpt = [{"from": speaker, "value": value} for speaker, value in speakers.items()]
    assert as_example({"conversations": sharegpt, "tools": json.dumps([LOOK])}) == wanted

    # Arrow gives each object the keys of all the others in its column.
    places = PLACES | {"at": {"type": "string", "enum": None}, "other": None}
    look = LOOK | {"parameters": {"type": "object", "properties": places, "required": None}}
    call = CALL | {"id": None, "arguments": {"at": None, "near": None, "other": None}}
    record = {
        "messages": [CHAT[0], CALLING[1] | {"tool_calls": [call]}, CALLING[2]],
        "tools": [{"type": "function", "function": look}],
        "chat_template_kwargs": {"enable_thinking": False, "date": None},
    }
    assert as_example(record) == wanted | {"template_args": {"enable_thinking": False}}


def test_the_arrays_that_pandas_gives_for_nested_lists_are_lists():
    def record(kind):
        schema = {"type": "object", "required": kind(["at"])}
        call = {"name": "look", "arguments": {"at": kind([1, 2])}}
        messages = kind([CHAT[0], CALLING[1] | {"tool_calls": kind([call])}])
        return {"messages": messages, "tools": kind([LOOK | {"parameters": schema}])}

    assert json.dumps(as_example(record(np.array))) == json.dumps(as_example(record(list)))


def test_a_tables_cell_is_messages_only_if_it_has_their_keys(tmp_path):
    records = [
        {"prompt": CHAT[:1], "chosen": CHAT[1:], "rejected": WORSE[1:], "tools": TOOLS},
        {"prompt": "[1, 2]", "chosen": '[{"from": "Oslo"}]', "rejected": " B", "tools": []},
    ]
    rows = [[x if isinstance(x, str) else json.dumps(x) for x in r.values()] for r in records]
    with (path := tmp_path / "pairs.csv").open("w") as file:
        csv.writer(file).writerows([records[0], *rows])
    assert [r for _, r in read_records(path, "example", "text", EXAMPLE_COLUMNS)] == records
    path.write_text(f'chosen,rejected\n"{CHAT}","{WORSE}"')  # as pandas writes lists
    with pytest.raises(jaxllama.Error, match=r"line 2: chosen .* double quotes"):
        read_records(path, "example", "text", EXAMPLE_COLUMNS)


def test_a_reply_keeps_its_weight():
    example = as_example({"conversations": [SHAREGPT[0], SHAREGPT[1] | {"weight": 0}, *SHAREGPT]})
    assert [turn.get("weight") for turn in example["messages"]] == [None, 0, None, None]


@pytest.mark.parametrize(
    ("example", "others"),
    [
        (TEXT, {"id": 1, "source": "web", "label": 0, "weight": 1.0, "input": None, 3: 4}),
        (PAIR, {"answer": "B", "label": True, "text": None, "messages": None}),
        ({"prompt": "", "completion": [5]}, {}),
        ({"text": "### Do:\nQ\n### Reply:\nA</s>"}, {"instruction": "Q", "output": "A"}),
        ({"text": "[INST] Q [/INST] A"}, {"conversations": SHAREGPT}),
        ({"text": "问题你好回答再见"}, {"instruction": "你好", "output": "再见"}),
        ({"text": "Q: 2+2 A: 4."}, {"answer": 4, "label": False, "target": 1, "labels": ["x"]}),
        ({"messages": CHAT}, {"tools": "[]"}),
    ],
)
def test_notes_and_copies_change_nothing(example, others):
    assert as_example(example | others) == example


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (PAIR | {"input": "cat"}, "'input' would be left out"),
        (PAIR | {"input": "a"}, "'input'"),
        (PAIR | {"Input": 7}, "'Input'"),
        (PAIR | {"system": "S"}, "'system'"),
        (PAIR | {"history": [["Q", "A"]]}, "'history'"),
        (PAIR | {"label": False}, "'label'"),
        (PAIR | {"kto_tag": 0}, "'kto_tag'"),
        (PAIR | {"weight": 0}, "'weight'"),
        (PAIR | TEXT, "'text'"),
        (TEXT | {"response": "no"}, "'response'"),
        (TEXT | {"answer": "yes"}, "'answer'"),
        (TEXT | {"conversations": SHAREGPT}, "'conversations'"),
        ({"messages": CHAT, "completion": "B"}, "'completion'"),
        (PAIR | {"tools": [{"name": "f"}]}, "'tools' is not supported"),
        ({"messages": CHAT, "tools": "[{'name': 'f'}]"}, "tools is .* not JSON"),
        ({"messages": CHAT, "chat_template_kwargs": [1]}, "chat_template_kwargs must be"),
        ({"prompt": CHAT, "completion": "B"}, "prompt ends with a turn of the assistant's"),
        ({"prompt": CHAT[:1], "completion": CHAT[:1]}, "completion has no reply"),
        ({"prompt": "Q", "chosen": "A"}, "rejected is missing"),
        ({"prompt": "Q", "chosen": " ", "rejected": ""}, "chosen is empty"),
        (PREFERENCE | {"rejected": 4}, "rejected must be a string"),
        (PREFERENCE | {"chosen": CHAT}, "chosen is messages, but rejected is a string"),
        (PREFERENCE | {"label": True}, "'label' .* KTO"),
        (PREFERENCE | {"question": "Why?"}, "'question' would be left out"),
        (PREFERENCE | {"prompt": None}, "no prompt in common"),
        ({"prompt": "Why?", "chosen": CHAT, "rejected": WORSE}, "'prompt' would be left out"),
        ({"chosen": CHAT[1:], "rejected": WORSE[1:]}, "no prompt in common"),
        ({"chosen": WITH_SYSTEM, "rejected": WITH_SYSTEM[::2]}, r"chosen\[1\] and rejected"),
        ({"messages": WITH_SYSTEM, "system": "T"}, "'system' differs"),
        ({"conversations": [{"from": "Bob", "value": "Q"}]}, r"\[0\] is from 'Bob'"),
        ({"conversations": [{"from": "gpt", "text": "Q"}]}, "under value"),
        ({"instruction": "Q"}, "no output"),
        ({"instruction": "Q", "output": 4}, "output must be a string"),
        ({"instruction": "Q", "output": "A", "response": "B"}, "'response'"),
        ({"instruction": "Q", "input": "I", "context": "C", "output": "A"}, "'context'"),
        ({"instruction": "Q", "output": "A", "history": ["ab"]}, "history must be"),
        ({"question": "Q", "answer": "A"}, r"the keys here are \['question', 'answer'\]"),
    ],
)
def test_a_key_that_is_not_honoured_is_refused_by_name(record, message):
    with pytest.raises(jaxllama.Error, match=message):
        as_example(record)


@pytest.mark.parametrize(
    ("record", "prompt", "others"),
    [
        ({"prompt": "Q", "system": "S"}, {"messages": WITH_SYSTEM[:2]}, {}),
        ({"messages": CHAT[:1], "system": "S"}, {"messages": WITH_SYSTEM[:2]}, {}),
        ({"conversations": SHAREGPT[:1]}, {"messages": CHAT[:1]}, {}),
        ({"instruction": "Q", "input": ""}, {"messages": CHAT[:1]}, {"output": "A"}),
        ({"prompt": "Say: cat"}, {"prompt": "Say: cat"}, {"input": "cat", "response": "A"}),
        ({"prompt": ""}, {"prompt": ""}, {"chosen": "A"}),
    ],
)
def test_a_prompt_is_parted_from_its_other_keys(record, prompt, others):
    assert as_prompt(record | others) == (prompt, others)


def test_a_sharegpt_prompts_last_reply_is_kept_from_the_model():
    assert as_prompt({"conversations": SHAREGPT}) == ({"messages": CHAT[:1]}, {"reply": "A"})


@pytest.mark.parametrize("key", ["input", "instruction", "history", "documents", "conversations"])
def test_a_key_that_could_change_a_prompt_is_refused(key):
    with pytest.raises(jaxllama.Error, match=f"'{key}'"):
        as_prompt({"prompt": "Q", key: ["other"]})


KEYS = """text prompt completion messages conversations instruction input output system history
    role content from value weight chosen rejected tools tool_calls name"""
keys = st.sampled_from(KEYS.split())
values = st.recursive(
    st.sampled_from([None, True, 0, math.nan, "", "Q", "gpt", "system", "assistant", CHAT]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=4,
)


@settings(max_examples=200)
@given(st.dictionaries(keys, values, max_size=3), st.sampled_from([as_prompt, as_example]))
def test_any_record_is_taken_or_refused_and_stays_as_it_was(record, convert):
    before = repr(record)
    try:
        convert(record)
    except jaxllama.Error as e:
        assert "\n" not in str(e)
    assert repr(record) == before


def test_finetunes_examples_are_encoded_like_their_twins():
    given = [{"messages": CHAT}, {"conversations": SHAREGPT}, {"instruction": "Q", "output": "A"}]
    reader = prepare(TINY, mesh="tensor=1").input_processor
    twin, *others = examples.encode_all(reader, examples.numbered(given, "Example"), 256)
    for other in others:
        assert (other.ids.tolist(), list(other.loss_mask)) == (
            twin.ids.tolist(),
            list(twin.loss_mask),
        )


def test_a_base_model_learns_and_answers_an_instruction_as_plain_text(tmp_path, capsys):
    base, record = REFERENCE / "olmo-tied", {"instruction": "Q", "input": "R", "output": "A"}
    given = examples.numbered([record, {"prompt": "Q\n\nR\n\n", "completion": "A"}], "Example")
    ours, twin = examples.encode_all(prepare(base, mesh="tensor=1").input_processor, given, 256)
    assert (ours.ids.tolist(), list(ours.loss_mask)) == (twin.ids.tolist(), list(twin.loss_mask))

    (tmp_path / "p.json").write_text(json.dumps([record]))
    flags = f"--model={base}", "--mesh=tensor=1", "--dtype=float32", "--max_gen_len=1"
    _, out, _ = run_command(capsys, "generate", *flags, f"--prompts_file={tmp_path}/p.json")
    assert jaxllama.load_tokenizer(base).decode(json.loads(out)["prompt_tokens"]) == "Q\n\nR\n\n"


def test_an_example_may_let_its_turns_spell_special_tokens():
    example = {"messages": CHAT, "special_in_messages": True}
    assert as_example(example | {"id": 1}) == example


def test_examples_that_never_end_are_refused(monkeypatch):
    monkeypatch.setattr(examples, "MOST_RECORDS", 10)
    with pytest.raises(jaxllama.Error, match="limit of 10"):
        examples.numbered(iter(lambda: TEXT, None), "Example")


def test_the_command_checks_a_table_before_it_opens_the_model(tmp_path, capsys):
    (tmp_path / "data.csv").write_text("Prompt,Input,Completion\na,,b\nTranslate,cat,chat\n")
    flags = [f"--data={tmp_path}/data.csv", f"--output={tmp_path}/out", "--model=./absent"]
    status, _, err = run_command(capsys, "finetune", *flags)
    assert status == 1
    assert "data.csv, line 3: 'input' would be left out" in err
