"""A schema leaves a valid reply as the model wrote it."""

import json

import jax.numpy as jnp
from support import load

REPLY = r'{"city": "Z\u00fcrich", "p": 1e-05}'
PROPERTIES = {"city": {"type": "string"}, "p": {"type": "number", "minimum": 0, "maximum": 1}}


def test_an_escape_and_an_exponent_reach_the_text():
    llm = load()
    prompt = llm.tokenizer.encode("=")
    said = jnp.array(llm.tokenizer.encode("=" + REPLY, eos=True))

    def favour(logits, tokens, length):
        return logits.at[said[length]].add(100)

    schema = {"type": "object", "properties": PROPERTIES}
    done = llm.generate(prompt, json_schema=schema, logits_processor=favour, temperature=0)
    assert (done.text, json.loads(done.text)) == (REPLY, {"city": "Zürich", "p": 1e-05})
