"""Runs the notebooks, and interrupts a cell as Jupyter's stop button does."""

import json
import time

import pytest
from support import ROOT, TINY, users_environment

pytestmark = pytest.mark.slow

SHOWN = {
    "tour": ["Paris", "tensor=2", "image/png", "p = "],
    "inside": ["Paris", "image/png"],
    "patching": ["image/png", "lies at ' France' at first, and at ' of' in the end"],
    "gradients": ["image/png", "Head 23.4", "The loss fell"],
    "grpo": ["image/png", "The reward rose"],
    "drafts_and_lora": ["image/png", "&gt;"],
}


@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").iterdir()), ids=lambda path: path.stem)
def test_it_runs_and_shows_its_results(path, tmp_path):
    import nbclient
    import nbformat

    notebook = nbformat.read(path, 4)
    nbclient.NotebookClient(notebook, timeout=600).execute(cwd=tmp_path, env=users_environment())
    outputs = json.dumps([cell.get("outputs") for cell in notebook.cells], ensure_ascii=False)
    assert [text for text in SHOWN[path.stem] if text not in outputs] == []


def test_an_interrupted_cell_leaves_the_model_usable():
    from jupyter_client.manager import start_new_kernel

    kernel, client = start_new_kernel(env=users_environment())

    def run(code):
        return client.execute(code, reply=True, timeout=300)["content"]["status"]

    ask = "llm.generate([[1, 5], [1, 9, 4]], max_gen_len=99, seed=0, ignore_eos=True)"
    tokens = f"[done.tokens for done in {ask}]"
    try:
        assert run(f"import jaxllama; llm = jaxllama.load({str(TINY)!r}); first = {tokens}") == "ok"
        for delay in (0.5, 0.63, 0.77):
            client.execute(f"while True: {ask}", stop_on_error=False)
            time.sleep(delay)
            kernel.interrupt_kernel()
            assert client.get_shell_msg(timeout=60)["content"]["ename"] == "KeyboardInterrupt"
            assert run(f"assert {tokens} == first") == "ok"
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)
