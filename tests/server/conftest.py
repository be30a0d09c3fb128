import json

import pytest
from served import (
    CONTEXT,
    DEFAULTS,
    MOST_BYTES,
    MOST_REQUESTS,
    ORIGIN,
    anthropic_client_of,
    client_of,
    naming,
    start,
)
from support import TINY, load
from training.adapter_files import write_peft

from convert import convert

# It asks for tool calls in the way of Hermes and Qwen.
TEMPLATE = """\
{{- bos_token }}
{%- if tools %}Tools: {{ tools | tojson }}
Call one as <tool_call>
{"name": <function-name>, "arguments": <args-json-object>}
</tool_call>
{% endif %}
{%- for message in messages %}
{{- message.role }}: {{ message.content or "" }}
{%- for call in message.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>
{%- endfor %}{{ eos_token }}
{%- endfor %}
{%- if add_generation_prompt %}{{ mood }}assistant:{% endif %}"""


@pytest.fixture(scope="session")
def served_folder(tmp_path_factory):
    folder = convert(TINY, tmp_path_factory.mktemp("served") / "tiny", to="hf")
    (folder / "jaxllama_manifest.json").unlink()  # whose checksums would not match these edits
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    path = folder / "generation_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | DEFAULTS))
    return folder


@pytest.fixture(scope="session")
def adapters(served_folder):
    """Their paths, by name."""
    paths = {name: served_folder.parent / name for name in ("first", "second")}
    write_peft(paths["first"], lora_alpha=64)
    write_peft(paths["second"], ranks={"blocks.0.mlp.up": 2}, seed=1, r=2, lora_alpha=256)
    return paths


@pytest.fixture(scope="session")
def server(served_folder, adapters):
    limits = f"--max_requests={MOST_REQUESTS}", f"--max_body_bytes={MOST_BYTES}"
    log = served_folder.parent / "serve.log"
    flags = "--stall_timeout_s=2", f"--cors_origins=https://a.test, {ORIGIN.upper()}/"
    with start(served_folder, log, *limits, *flags, naming(adapters)) as running:
        yield running


@pytest.fixture
def client(server):
    with client_of(server) as own:
        yield own


@pytest.fixture
def claude(server):
    with anthropic_client_of(server) as own:
        yield own


@pytest.fixture(scope="session")
def twin(served_folder):
    """The served model, in this process."""
    with load(served_folder, max_seq_len=CONTEXT) as llm:
        yield llm
