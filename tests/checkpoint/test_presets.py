import dataclasses
import json
import shutil

import pytest
from support import TINY

import jaxllama
from jaxllama.checkpoint import open_checkpoint, read_config
from jaxllama.checkpoint.presets import PRESETS
from jaxllama.config import RopeScaling

PUBLISHED = {
    "7B": 6_738_415_616,
    "13B": 13_015_864_320,
    "30B": 32_528_943_616,
    "65B": 65_285_660_672,
    "llama2-7b": 6_738_415_616,
    "llama2-13b": 13_015_864_320,
    "llama2-70b": 68_976_648_192,
    "codellama-7b": 6_738_546_688,
    "codellama-13b": 13_016_028_160,
    "codellama-34b": 33_743_970_304,
    "codellama-70b": 68_976_910_336,
    "codellama-7b-python": 6_738_415_616,
    "codellama-13b-python": 13_015_864_320,
    "llama3-8b": 8_030_261_248,
    "llama3-70b": 70_553_706_496,
    "llama3.1-8b": 8_030_261_248,
    "llama3.1-70b": 70_553_706_496,
    "llama3.1-405b": 405_853_388_800,
    "llama3.2-1b": 1_235_814_400,
    "llama3.2-3b": 3_212_749_824,
    "olmo-1b": 1_176_764_416,
    "olmo-7b": 6_888_095_744,
    "olmo2-1b": 1_484_916_736,
    "olmo3-7b": 7_298_011_136,
    "mistral-7b": 7_241_732_096,
    "ministral-8b": 8_019_808_256,
    "qwen2.5-7b": 7_615_616_512,
    "qwen3-8b": 8_190_735_360,
    "smollm3-3b": 3_075_098_624,
    "granite3.3-2b": 2_533_539_840,
    "llama4-scout": 107_769_861_120,  # both without the vision tower
    "llama4-maverick": 400_711_848_960,
    "olmoe-1b-7b": 6_919_161_856,
    "mixtral-8x7b": 46_702_792_704,
    "qwen3-30b-a3b": 30_532_122_624,
}
OLD = {"vocab_size": 32000}
NEW = {"vocab_size": 128256, "n_kv_heads": 8, "rope_theta": 5e5}
SCALED = NEW | {"use_scaled_rope": True}
PARAMS = {  # dim, layers, heads, multiple_of, ffn_dim_multiplier and the other keys
    "7B": (4096, 32, 32, 256, None, OLD | {"norm_eps": 1e-6}),
    "30B": (6656, 60, 52, 256, None, OLD | {"norm_eps": 1e-6}),
    "65B": (8192, 80, 64, 256, None, OLD),
    "llama2-13b": (5120, 40, 40, 256, None, OLD),
    "llama2-70b": (8192, 80, 64, 4096, 1.3, OLD | {"n_kv_heads": 8}),
    "codellama-34b": (8192, 48, 64, 256, 1.0, OLD | {"n_kv_heads": 8, "rope_theta": 1000000}),
    "llama3-8b": (4096, 32, 32, 1024, 1.3, NEW),
    "llama3.1-8b": (4096, 32, 32, 1024, 1.3, SCALED),
    "llama3.1-405b": (16384, 126, 128, 4096, 1.2, SCALED),
    "llama3.2-1b": (2048, 16, 32, 256, 1.5, SCALED),
    "llama3.2-3b": (3072, 28, 24, 256, 1.0, SCALED),
}


def test_parameter_counts_are_the_published_ones():
    assert {name: config.n_params for name, config in PRESETS.items()} == PUBLISHED


@pytest.mark.parametrize("name", PARAMS)
def test_a_releases_params_json_gives_its_preset(name, tmp_path):
    *sizes, others = PARAMS[name]
    keys = ("dim", "n_layers", "n_heads", "multiple_of", "ffn_dim_multiplier")
    (tmp_path / "params.json").write_text(json.dumps(dict(zip(keys, sizes, strict=True)) | others))
    assert read_config(tmp_path) == PRESETS[name]


def test_llama_32_scales_rope_by_32_and_31_by_8():
    assert read_config("llama3.2-1b").rope_scaling.factor == 32
    assert read_config("Llama3.1-8B").rope_scaling.factor == 8


@pytest.mark.parametrize("place", ["7B", "llama/7B"])
def test_a_preset_is_found_under_the_model_folder(place, tmp_path, monkeypatch):
    shutil.copytree(TINY, tmp_path / place)
    monkeypatch.setenv("JAXLLAMA_MODEL_DIR", str(tmp_path))
    assert open_checkpoint("7B").path == tmp_path / place
    with pytest.raises(jaxllama.Error, match="llama/13B"):
        open_checkpoint("13B")


def test_an_existing_path_wins_over_a_preset(tmp_path, monkeypatch):
    shutil.copytree(TINY, tmp_path / "7B")
    monkeypatch.chdir(tmp_path)
    assert read_config("7B").dim == 64


def test_a_preset_without_files_says_how_to_get_on(monkeypatch):
    monkeypatch.delenv("JAXLLAMA_MODEL_DIR", raising=False)
    with pytest.raises(jaxllama.Error, match=r"JAXLLAMA_MODEL_DIR.*random_weights"):
        open_checkpoint("llama3-8b")
    with pytest.raises(jaxllama.Error, match="Did you mean the preset llama3-8b"):
        open_checkpoint("llama-3-8b")


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("n_layers", 10**9),
        ("dim", True),
        ("n_kv_heads", 5),
        ("head_dim", 127),
        ("norm_eps", float("nan")),
        ("rope_theta", 1),
        ("clip_qkv", -1.0),
        ("tied", "no"),
        ("norm", "batch"),
        ("eos_ids", ("2",)),
        ("qk_norm", "rms"),
        ("branch_scale", 0),
        ("attention_scale", -1.0),
        ("layer_pattern", ()),
    ],
)
def test_a_config_checks_itself(field, value):
    with pytest.raises(jaxllama.Error, match=field):
        dataclasses.replace(PRESETS["7B"], **{field: value})


def test_rope_scaling_checks_itself():
    with pytest.raises(jaxllama.Error, match="factor"):
        RopeScaling(kind="linear", factor=float("inf"))
    with pytest.raises(jaxllama.Error, match="high_freq_factor"):
        RopeScaling(kind="llama3", factor=8, high_freq_factor=0.5)
