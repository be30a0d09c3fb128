"""A published mixture of experts, against what transformers 5.27.1 gave for it in float32.

That was `generate(do_sample=False)` after `apply_chat_template`. It is kept here and not under
`@recorded`, whose check would run torch on this model too.
"""

import pytest
from support import assert_close, load

CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Why is the sky blue?"},
]
TEXT = (
    "The sky appears blue due to a process called Rayleigh scattering. "
    "As sunlight reaches Earth's atmosphere,"
)
LOGPROBS = [
    *(-0.013593, -0.00581, -0.001989, -0.000982, -0.536481, -0.000002, -0.00137, -0.019859),
    *(-0.083657, -0.020255, -0.000084, -0.000646, -0.001199, -0.000061, -0.172729, -0.415782),
    *(-0.003867, -0.00016, -0.005085, -0.004225, -0.067781, -0.000326, -0.000038, -0.000044),
]


@pytest.mark.slow
def test_granite_gives_transformers_greedy_text():
    with load("ibm-granite/granite-3.1-1b-a400m-instruct", max_seq_len=64) as llm:
        reply = llm.chat(CHAT, temperature=0, max_gen_len=len(LOGPROBS))
    assert reply.text == TEXT
    assert_close(reply.logprobs, LOGPROBS)
