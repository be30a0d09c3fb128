"""SmolLM2-135M against transformers. Its 9 heads and 3 KV heads divide few device counts."""

import numpy as np
import pytest
from support import SMOL, assert_close, load, log_softmax

pytestmark = pytest.mark.slow

PROMPT = "The history of the printing press begins"
GREEDY = {"temperature": 0, "max_gen_len": 64, "ignore_eos": True}
VECTOR = np.random.default_rng(0).normal(0, 2, 576).astype(np.float32)


@pytest.fixture(scope="module")
def reference():
    """The prompt's ids, 64 greedy tokens, and the logits of both, plain and steered."""
    torch, transformers = (pytest.importorskip(name) for name in ("torch", "transformers"))
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    prompt = transformers.AutoTokenizer.from_pretrained(SMOL)(PROMPT).input_ids
    with torch.no_grad():
        ids = model.generate(
            torch.tensor([prompt]), max_new_tokens=64, do_sample=False, eos_token_id=-1
        )
        plain = model(ids).logits[0].numpy()
        vector = torch.from_numpy(VECTOR)
        model.model.layers[12].register_forward_hook(lambda _, __, x: x + vector)
        steered = model(ids).logits[0].numpy()
    return prompt, ids[0, len(prompt) :].tolist(), plain, steered


@pytest.mark.parametrize("devices", [1, 2, 3, 8])
def test_logits_greedy_tokens_and_logprobs(reference, devices):
    prompt, tokens, logits, _ = reference
    with load(SMOL, mesh=f"tensor={devices}", max_batch_size=1) as llm:
        assert_close(llm.logits(prompt + tokens), logits, atol=1e-3)
        done = llm.generate(PROMPT, **GREEDY)
    assert (done.prompt_tokens, done.tokens) == (prompt, tokens)
    assert_close(done.logprobs, log_softmax(logits[len(prompt) - 1 : -1]).max(-1), atol=1e-3)


def test_logprobs_with_a_steering_vector(reference):
    prompt, tokens, plain, steered = reference
    assert np.abs(log_softmax(plain) - log_softmax(steered)).max() > 1
    with load(SMOL) as llm:
        hooks = {"blocks.12": lambda x: x + VECTOR}
        done = llm.generate(prompt + tokens, hooks=hooks, full_logprobs=True, max_gen_len=1)
        score = llm.score(prompt, tokens, hooks=hooks)
    expected = log_softmax(steered[len(prompt) - 1 :])
    assert_close(done.full_logprobs, expected[-1:], atol=1e-3)
    assert_close(score.logprobs, expected[range(64), tokens], atol=1e-3)


def test_bfloat16_perplexity_is_within_one_percent(reference):
    prompt, tokens, logits, _ = reference
    ids = prompt + tokens
    exact = log_softmax(logits)[range(len(ids) - 1), ids[1:]]
    with load(SMOL, dtype="bfloat16") as llm:
        rounded = llm.score(ids).logprobs
    assert np.exp(-np.mean(rounded)) == pytest.approx(np.exp(-exact.mean()), rel=0.01)
