"""What OpenAI's client gets from the server, against the same model called in Python."""

import asyncio
import re

import openai
import pytest
from served import CONTEXT, DEFAULTS, HELLO, KEY, answer, client_of, post
from support import ROOT, assert_close, random_ids


def test_concurrent_streams_equal_chat_and_compile_nothing(server, twin):
    compiled = server.metric("jaxllama_compile_seconds")
    chats = [[{"role": "user", "content": "The cat sat. " * (1 + 6 * i)}] for i in range(10)]

    async def reply(client, seed):
        events = await client.chat.completions.create(
            model="tiny", messages=chats[seed], seed=seed, max_tokens=20 + seed, stream=True
        )
        choices = [event.choices[0] async for event in events]
        assert choices[0].delta.role == "assistant"
        assert [choice.finish_reason for choice in choices[:-1]] == [None] * (len(choices) - 1)
        return "".join(choice.delta.content or "" for choice in choices), choices[-1].finish_reason

    async def replies():
        async with client_of(server, kind=openai.AsyncOpenAI) as client:
            return await asyncio.gather(*(reply(client, seed) for seed in range(len(chats))))

    got = asyncio.run(replies())
    expected = [twin.chat(c, seed=i, max_gen_len=20 + i, **DEFAULTS) for i, c in enumerate(chats)]
    assert got == [(done.text, done.finish_reason) for done in expected]
    assert server.metric("jaxllama_compile_seconds") == compiled > 0


def test_a_chat_has_its_choices_logprobs_and_usage(client, twin):
    messages = [{"role": "developer", "content": [{"type": "text", "text": "Be brief."}]}, *HELLO]
    request = {"n": 3, "seed": 5, "temperature": 1.5, "top_p": 1, "top_logprobs": 2}
    reply = client.chat.completions.create(
        model="tiny", messages=messages, max_completion_tokens=6, logprobs=True, **request
    )
    chats = [[messages[0] | {"role": "system"}, *HELLO]] * request.pop("n")
    expected = twin.chat(chats, max_gen_len=6, **DEFAULTS | request)

    assert len({choice.message.content for choice in reply.choices}) == 3
    for index, (choice, done) in enumerate(zip(reply.choices, expected, strict=True)):
        assert (choice.index, choice.message.content) == (index, done.text)
        steps = choice.logprobs.content
        assert_close([step.logprob for step in steps], done.logprobs)
        tops = [[other.logprob for other in step.top_logprobs] for step in steps]
        assert_close(tops, [list(top.values()) for top in done.top_logprobs])
        spelled = bytes(byte for step in steps for byte in step.bytes or [])
        assert spelled.decode(errors="ignore") == done.text.replace("\ufffd", "")
    prompt, generated = len(expected[0].prompt_tokens), sum(len(done.tokens) for done in expected)
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (prompt, prompt + generated)
    assert (reply.object, reply.model) == ("chat.completion", "tiny")


@pytest.mark.parametrize("prompt", ["The cat", [1, 7, 9], ["A", "B c"], [[1, 7], [1, 8, 9]]])
def test_each_form_of_prompt_gets_n_choices(client, twin, prompt):
    reply = client.completions.create(model="tiny", prompt=prompt, n=2, seed=-2)
    prompts = [prompt] if prompt in ("The cat", [1, 7, 9]) else prompt
    twice = [one for one in prompts for _ in range(2)]
    expected = twin.generate(twice, seed=2**64 - 2, max_gen_len=16, **DEFAULTS)
    assert [choice.text for choice in reply.choices] == [done.text for done in expected]
    assert reply.usage.prompt_tokens == sum(len(done.prompt_tokens) for done in expected[::2])


def test_a_stop_string_reaches_no_stream(client, twin):
    text = twin.generate("The cat", temperature=0, max_gen_len=30).text
    stop = re.findall("[a-z]{2}", text)[-1]
    events = list(
        client.completions.create(
            model="tiny", prompt="The cat", temperature=0, max_tokens=30, stop=stop, stream=True
        )
    )
    assert "".join(event.choices[0].text for event in events) == text.partition(stop)[0]
    assert events[-1].choices[0].finish_reason == "stop"


def test_an_echo_scores_the_prompt_and_streams_the_same(client, twin):
    prompt = "The café sat"
    request = {"model": "tiny", "prompt": prompt, "echo": True, "logprobs": 0, "temperature": 0}
    (whole,) = client.completions.create(**request, max_tokens=5).choices
    done, score = twin.generate(prompt, temperature=0, max_gen_len=5), twin.score(prompt)
    assert whole.text == prompt + done.text
    first, *rest = whole.logprobs.token_logprobs
    assert (first, whole.logprobs.tokens[0]) == (None, "<s>")
    assert_close(rest, score.logprobs + done.logprobs)
    placed = list(zip(whole.logprobs.tokens, whole.logprobs.text_offset, strict=True))
    for token, offset in placed[2 : len(done.prompt_tokens)]:
        assert token.startswith("bytes:") or whole.text.startswith(token, offset)
    assert placed[len(done.prompt_tokens)][1] == len(prompt)

    usage = {"include_usage": True}
    *events, last = client.completions.create(
        **request, max_tokens=5, stream=True, stream_options=usage
    )
    pieces = [event.choices[0] for event in events]
    assert "".join(piece.text for piece in pieces) == whole.text
    for key in ("tokens", "text_offset"):
        joined = [item for piece in pieces for item in getattr(piece.logprobs, key)]
        assert joined == getattr(whole.logprobs, key)
    assert (last.choices, last.usage.total_tokens) == ([], len(placed))

    alone = client.completions.create(**request, max_tokens=0)
    assert (alone.choices[0].text, alone.usage.total_tokens) == (prompt, len(done.prompt_tokens))
    assert_close(alone.choices[0].logprobs.token_logprobs[1:], score.logprobs)


def test_the_context_ends_a_reply_and_a_repeated_prompt_is_cached(server, client):
    request = {"model": "tiny", "prompt": random_ids(CONTEXT - 3), "temperature": 0}
    first, second = (client.completions.create(**request) for _ in range(2))
    assert (first.usage.completion_tokens, first.choices[0].finish_reason) == (3, "length")
    assert second.usage.prompt_tokens_details.cached_tokens == CONTEXT - 16
    assert "cut short" not in server.log.read_text()


def test_a_client_finds_only_its_own_prompts_in_the_cache(server):
    def cached(**headers):
        body = {"prompt": random_ids(40), "max_tokens": 1}
        _, reply = answer(post(server, body, headers=headers))
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    other = {"X-Forwarded-For": "192.0.2.1"}  # only a label, as a proxy would add it
    assert [cached(), cached(**other), cached(), cached(**other)] == [0, 0, 32, 32]


def test_models_and_metrics(server, client):
    card, *adapted = client.models.list()
    assert [(own.id, own.parent) for own in adapted] == [("first", "tiny"), ("second", "tiny")]
    assert (card.id, card.max_model_len) == ("tiny", CONTEXT)
    assert client.models.retrieve("tiny") == card

    names = "prompt_tokens_total", "generated_tokens_total", "first_token_seconds_count"
    before = [server.metric(f"jaxllama_{name}") for name in names]
    client.completions.create(model="tiny", prompt=[1, 5], n=2, extra_body={"ignore_eos": True})
    after = [server.metric(f"jaxllama_{name}") for name in names]
    assert [now - then for now, then in zip(after, before, strict=True)] == [2, 32, 1]


def test_the_manuals_clients_run(server, capsys):
    blocks = re.findall(r"^```py\n(.*?)^```", (ROOT / "docs/serving.md").read_text(), re.M | re.S)
    code = "\n".join(blocks)
    assert code.count("http://") == code.count("http://127.0.0.1:8000") == 2
    code = code.replace("http://127.0.0.1:8000", server.url).replace('"unused"', repr(KEY))
    exec(code, {})
    assert capsys.readouterr().out
