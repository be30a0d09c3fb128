"""Names and helpers that several test files share."""

from pathlib import Path

ROOT = Path(__file__).parent.parent
REFERENCE = ROOT / "tests" / "data" / "reference"
TINY = REFERENCE / "meta-llama2"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
