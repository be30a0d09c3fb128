"""How tokens are named in OpenAI's log-probabilities."""

import types

from support import TINY

import jaxllama
from jaxllama.server.logprobs import LogprobsFormatter


def test_of_two_tokens_with_one_text_the_likelier_stands():
    tokenizer = jaxllama.load_tokenizer(TINY)
    letter, byte = map(tokenizer.vocabulary.token_id, ("a", "<0x61>"))
    scored = types.SimpleNamespace(
        tokens=[byte], logprobs=[-3.0], top_logprobs=[{letter: -1.0, byte: -3.0}]
    )
    assert LogprobsFormatter(tokenizer).for_text(scored, True, [0])["top_logprobs"] == [{"a": -1.0}]
