"""What a type checker makes of programs that use the public interface."""

import dataclasses
import inspect
import re
import subprocess
import sys

import pytest
from support import ROOT

from jaxllama import LLM, load
from jaxllama.model_loader.options import LoadOptions
from jaxllama.sampling.options import Options
from jaxllama.superposed.options import SuperposedOptions
from jaxllama.training.options import TrainingOptions

PROGRAM = """
from typing import assert_type
import numpy as np
import jaxllama
from jaxllama import Chunk, Completion, Drafts, Score

llm, turn = jaxllama.load("a", mesh="tensor=2"), {"role": "user", "content": "Hi"}
assert_type(llm.generate("a", temperature=0, stop=["b"]), Completion)
assert_type(llm.generate([1, 2], progress=True), Completion)
assert_type(llm.generate({"prompt": "a"}), Completion)
assert_type(llm.generate(["a", "b"]), list[Completion])
assert_type(llm.generate([[1], [2]]), list[Completion])
assert_type(next(llm.stream("a")), Chunk)
assert_type(next(llm.stream(prompts="a", seed=1)), Chunk)
assert_type(next(llm.as_completed(prompts=["a"])), tuple[int, Completion])
assert_type(llm.finetune(examples=[], steps=1), jaxllama.Finetuning)
assert_type(llm.chat([turn]), Completion)
assert_type(llm.chat([[turn]]), list[Completion])
assert_type(llm.score("a", "b"), Score)
assert_type(llm.score("a", ["b", "c"]), list[Score])
assert_type(llm.score(["a", "b"]), list[Score])
assert_type(llm.logits("a"), np.ndarray)
assert_type(llm.hidden_states(["a"]), list[np.ndarray])
assert_type(llm.superpose("a", 2, alpha=0.5), Drafts)
llm.generate(np.arange(3)).text
llm.finetune([], held_out=0.1, output="run").losses
llm.activations("a", "blocks.0")["blocks.0"].shape
llm.gradients(["a"], lambda x: x[-1, 0], "norm")[0]["norm"].shape

async def main() -> None:
    assert_type(await llm.agenerate("a"), Completion)
    async for chunk in llm.astream(prompts="a"):
        assert_type(chunk, Chunk)

llm.generate("a", temperature="hot")  # wrong
llm.generate("a").txet  # wrong
llm.generate(["a"]).text  # wrong
llm.stream("a", max_tokens=3)  # wrong
llm.superpose("a", top_p=0.5)  # wrong
llm.finetune([], steps="many")  # wrong
jaxllama.load("a", max_seq_len="long")  # wrong
llm.chat([turn], top_k=0.5)  # wrong
llm.agenerate("a", sed=1)  # wrong
llm.score("a", top_k=1)  # wrong
jaxllama.laod  # wrong
"""


@pytest.mark.slow
def test_mypy_knows_each_result_and_finds_each_mistake(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", tmp_path / "program.py"]
    out = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    wrong = {n for n, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# wrong")}
    assert set(map(int, re.findall(r"program.py:(\d+): error", out))) == wrong, out


@pytest.mark.parametrize(
    ("function", "options"),
    [
        (LLM.generate, Options),
        (LLM.superpose, SuperposedOptions),
        (LLM.finetune, TrainingOptions),
        (load, LoadOptions),
    ],
)
def test_help_shows_every_option(function, options):
    names = {field.name for field in dataclasses.fields(options)} - {"given", "source"}
    assert names <= inspect.signature(function).parameters.keys()
    assert names == set(re.findall(r"^    (\w+): ", function.__doc__, re.M))
