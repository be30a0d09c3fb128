"""The harness's `apply_chat_template`."""

import copy
import json

import pytest
from support import TINY, load, run_command

from benchmarks import harness_tasks

TURNS = [
    {"role": "user", "content": "Is </s> a token?"},
    {"role": "assistant", "content": "No"},
    {"role": "user", "content": "Sure?"},
]


@pytest.mark.harness
def test_a_chat_is_scored_and_continued_from_its_own_tokens():
    from lm_eval.api.instance import Instance

    from jaxllama.evaluation.harness import HarnessModel

    llm = load()
    model = HarnessModel(llm)
    context = copy.deepcopy(model.apply_chat_template(TURNS))
    assert context == "<s>[INST] Is </s> a token? [/INST] No </s><s>[INST] Sure? [/INST]"
    assert model.tok_encode(context) == llm.tokenizer.encode_chat(TURNS)
    [(total, _)] = model.loglikelihood([Instance("loglikelihood", {}, (context, "Yes"), 0)])
    assert total == pytest.approx(llm.score({"messages": TURNS}, "Yes").total, abs=1e-4)

    begun = model.apply_chat_template(TURNS[:2], add_generation_prompt=False)
    ids = llm.tokenizer.encode_chat(TURNS[:2], continue_final_message=True)
    assert (begun[-10:], model.tok_encode(begun)) == ("[/INST] No", ids)
    assert "[INST]" in model.chat_template(True)
    assert model.tokenizer_name == HarnessModel(llm).tokenizer_name


@pytest.mark.slow
def test_the_command_asks_a_task_as_chats(tmp_path, capsys, monkeypatch):
    from jaxllama.evaluation.harness import HarnessModel

    asked = []

    def score(self, requests, **_):
        asked.extend(context for _, context, _ in requests)
        return [(-1.0, False)] * len(requests)

    monkeypatch.setattr(HarnessModel, "_loglikelihood_tokens", score)
    task = harness_tasks.write(tmp_path, questions=1)["choice"]
    flags = f"--model={TINY}", "--mesh=tensor=1", f"--tasks={task}", "--json"
    status, out, _ = run_command(capsys, "evaluate", *flags, "--apply_chat_template")
    assert (status, list(json.loads(out)), len(asked)) == (0, ["choice"], 4)
    assert load().tokenizer.decode(asked[0]).endswith("Answer: [/INST]")
