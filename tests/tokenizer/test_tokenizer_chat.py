import datetime

import numpy as np
import pytest
from tokenizer_samples import CONVERSATION, HI, NOTHING, sample, write_json, write_small

from jaxllama.data.dataset_formats import as_prompt
from jaxllama.errors import PromptError, TokenizerError
from jaxllama.tokenizer import load_tokenizer


def with_template(folder, template, kind="byte_fallback"):
    (write_small(kind, folder) / "chat_template.jinja").write_text(template, encoding="utf-8")
    return load_tokenizer(folder)


def turns(*roles):
    return [{"role": role, "content": "x"} for role in roles]


def test_golden_chats(request):
    llama2, llama3 = (sample(kind, request).tokenizer for kind in ("llama2", "llama3"))
    assert llama2.encode_chat(HI) == [1, 518, 25580, 29962, 6324, 518, 29914, 25580, 29962]
    user, assistant = [128006, 882, 128007, 271], [128006, 78191, 128007, 271]
    assert llama3.encode_chat(HI) == [128000, *user, 13347, 128009, *assistant]


def test_llama2_format(request):
    _, tokenizer, encode, _ = sample("sentencepiece", request)
    past = "[INST] <<SYS>>\n Be brief. \n<</SYS>>\n\n\nWhat is 2+2? [/INST] Four 🦙 "
    expected = [1, *encode(past), 2, 1, *encode("[INST] And  then? [/INST]")]
    assert tokenizer.encode_chat(CONVERSATION) == expected


def test_llama3_format(request):
    tokenizer = sample("tiktoken", request).tokenizer
    bos, start, end, eot, blank_line = 265, 271, 272, 274, 261
    expected = [bos, start, *b"user", end, blank_line, *b"Hi", eot]
    expected += [start, *b"assistant", end, blank_line]
    assert tokenizer.encode_chat([{"role": "user", "content": " Hi\n"}]) == expected


@pytest.mark.parametrize("kind", ["sentencepiece", "tiktoken", "byte_fallback"])
def test_a_template_that_writes_bos_gives_one(kind, tmp_path):
    tokenizer = with_template(tmp_path, "{{ bos_token }}{{ messages[0].content }}", kind)
    assert tokenizer.encode_chat(HI) == [tokenizer.bos_id, *tokenizer.encode("Hi", bos=False)]


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("  {% if add_generation_prompt %}\nyes\n  {% endif %}\n", "yes\n"),
        ("{% for i in [1, 2] %}{{ i }}{% break %}{% endfor %}", "1"),
        ("{% generation %}{{ messages[0].role }}{% endgeneration %}", "user"),
        ("{{ {'b': '<é>', 'a': 1} | tojson }}", '{"b": "<é>", "a": 1}'),
        ("{{ [1] | tojson(indent=1) }}", "[\n 1\n]"),
        ("{{ eos_token | length }}{{ tools is none }}", "4True"),
    ],
)
def test_what_templates_assume(template, text, tmp_path):
    tokenizer = with_template(tmp_path, template)
    assert tokenizer.decode(tokenizer.encode_chat(NOTHING)) == text


def test_a_template_can_tell_the_date(tmp_path):
    tokenizer = with_template(tmp_path, "{{ strftime_now('%Y') }}")
    before = datetime.date.today().year
    assert (
        before
        <= int(tokenizer.decode(tokenizer.encode_chat(NOTHING)))
        <= datetime.date.today().year
    )


def test_the_template_file_wins_over_the_default_in_the_config(tmp_path):
    write_small("byte_level", tmp_path)
    listed = [{"name": "tool_use", "template": "a"}, {"name": "default", "template": "b"}]
    write_json(tmp_path, tokenizer_config={"chat_template": listed})
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.encode_chat(NOTHING) == tokenizer.encode("b")
    assert with_template(tmp_path, "c", "byte_level").encode_chat(NOTHING) == tokenizer.encode("c")


@pytest.mark.parametrize(
    "template",
    [
        "a{{ messages.__class__ }}",
        "a{{ raise_exception.__globals__ }}",
        "a{{ messages | attr('__class__') }}",
        "a{{ '{0.__class__}'.format(messages) }}",
        "a{{ messages.append(1) }}",
        "a{% include 'config.json' %}",
        "a{% if %}",
        "a{{ 1 / 0 }}",
        "",
    ],
)
def test_unsafe_and_broken_templates_fail_only_in_chat(template, tmp_path):
    tokenizer = with_template(tmp_path, template)
    assert tokenizer.encode("the") == [1, 265]
    with pytest.raises(TokenizerError, match="chat template"):
        tokenizer.encode_chat(HI)


def test_a_template_cannot_reach_the_callers_objects(tmp_path):
    tokenizer = with_template(tmp_path, "a{{ messages[0].file.touch() }}")
    with pytest.raises(PromptError, match="only strings"):
        tokenizer.encode_chat([{**HI[0], "file": tmp_path / "touched"}])
    assert not (tmp_path / "touched").exists()


def test_a_templates_own_refusal_is_passed_on(tmp_path):
    with pytest.raises(PromptError, match="no system role"):
        with_template(tmp_path, "{{ raise_exception('no system role') }}").encode_chat(HI)


def test_a_template_may_have_roles_of_its_own(tmp_path):
    tokenizer = with_template(
        tmp_path, "{{ messages[0].role == 'observation' }} {{ messages[0].content }}"
    )
    assert tokenizer.decode(tokenizer.encode_chat(turns("observation"))) == "True x"
    with pytest.raises(PromptError, match="role 'User'"):
        tokenizer.encode_chat(turns("User"))


@pytest.mark.parametrize("kind", ["sentencepiece", "byte_level"])
def test_a_hugging_face_folder_without_a_template_cannot_chat(kind, tmp_path):
    write_json(write_small(kind, tmp_path), tokenizer_config={})
    with pytest.raises(TokenizerError, match="no chat template"):
        load_tokenizer(tmp_path).encode_chat(HI)


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([], "non-empty list"),
        ("Hi", "non-empty list"),
        (HI[0], "non-empty list"),
        (["Hi"], "with a role"),
        ([{"role": "user"}], "content"),
        ([{"role": "user", "content": [{"text": "Hi"}]}], "parts like"),
        ([{"role": "user", "content": "\ud83d"}], "surrogate"),
        ([{"role": "assistant", "tool_calls": [{}]}], "tool_calls"),
        (turns("human"), "role 'human'"),
    ],
)
@pytest.mark.parametrize("kind", ["sentencepiece", "tiktoken"])
def test_malformed_messages_are_refused(kind, messages, cause, request):
    with pytest.raises(PromptError, match=cause):
        sample(kind, request).tokenizer.encode_chat(messages)


@pytest.mark.parametrize(
    ("message", "named"),
    [
        ({"content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}, "image_url"),
        ({"content": [{"type": "text", "text": "Hi"}, {"type": "image"}]}, "image"),
        ({"content": [{"type": "input_image"}]}, "input_image"),
        ({"content": [{"type": "text", "text": "Hi", "image": "a.png"}]}, "image"),
        ({"content": {"type": "image", "url": "a.png"}}, "image"),
        ({"content": "Hi", "images": [np.zeros((2, 2, 3))]}, "images"),
    ],
)
def test_an_image_is_refused_by_name(message, named, request):
    tokenizer = sample("tiktoken", request).tokenizer
    with pytest.raises(PromptError, match=rf"messages\[1\] has image input \('{named}'\)"):
        tokenizer.encode_chat([*HI, {"role": "user", **message}])


def test_an_image_beside_a_records_conversation_is_refused():
    with pytest.raises(PromptError, match="'image' is not supported"):
        as_prompt({"image": "a.png", "messages": HI})


def test_a_tables_empty_column_of_images_is_no_image(request):
    tokenizer = sample("tiktoken", request).tokenizer
    parts = [{"type": "text", "text": "Hi", "image": None}]
    turns = [{"role": "user", "content": parts, "images": []}]
    assert tokenizer.encode_chat(turns) == tokenizer.encode_chat(HI)


@pytest.mark.parametrize(
    "roles", ["system", "user assistant assistant user", "user assistant", "user system user"]
)
def test_llama2_turns_must_alternate(roles, request):
    with pytest.raises(PromptError, match="in turn"):
        sample("sentencepiece", request).tokenizer.encode_chat(turns(*roles.split()))
