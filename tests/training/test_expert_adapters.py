"""Adapters for mixtures of experts: peft's layouts in both directions, targets and merging."""

import dataclasses

import numpy as np
import pytest
import safetensors.numpy
from adapter_files import dequantized, read_tensors, to_record, write_recorded
from expert_models import MIXED, NARROW, numpy_logits, random_tensors, write_converted
from families.family_models import MIXTURES, options
from recording import recorded
from small_models import COLUMNS, IDS, noise, write_config, write_model
from support import TINY, assert_close, load, quick_only, slow
from torch_models import open_with_peft, their_logits, their_model, train_with_peft

import jaxllama
from convert import convert
from jaxllama.checkpoint import read_config
from jaxllama.lora.adapter import Adapter, LowRank, target_modules
from jaxllama.lora.peft_format import read_adapter, write_adapter
from jaxllama.training.new_adapter import initial_adapter
from jaxllama.training.options import TrainingOptions

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

LAYERS = "base_model.model.model.layers"
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
CASES = {  # by family, and peft's options
    "llama4_text": {
        "target_modules": ["q_proj", "up_proj"],
        "target_parameters": [*STACKS, "router.weight"],
        "bias": "all",
        "use_rslora": True,
        "rank_pattern": {"1.feed_forward.experts.down_proj": 3, "router.weight": 2},
        "alpha_pattern": {"gate_up_proj": 3},
    },
    "llama4": {  # whose q_proj is the vision tower's too
        "target_modules": ["q_proj"],
        "target_parameters": STACKS[:1],
        "modules_to_save": ["model.layers.1.self_attn.k_proj"],
        "rank_pattern": {"^language_model.model.layers.2.*": 2},
    },
    "mixtral": {"target_modules": ["w1", "w2", "w3", "gate"]},  # which peft converts
    "qwen3_moe": {
        "target_modules": ["gate_proj", "up_proj", "down_proj"],
        "modules_to_save": ["gate"],
    },
    "olmoe": {"target_modules": [], "target_parameters": [f"{i}.mlp.{STACKS[i]}" for i in (0, 1)]},
    "granitemoe": {"target_modules": ["v_proj"], "target_parameters": [*STACKS, "router.weight"]},
}


def family_of(case):
    return {"llama4": "llama4_text"}.get(case, case)


def config_of(folder, family, **changes):
    write_config(folder, options(family) | changes)
    return read_config(folder)


def with_vision(text):
    import transformers

    sizes = dict.fromkeys(("projector_input_dim", "projector_output_dim", "vision_output_dim"), 8)
    vision = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28}
    config = transformers.Llama4Config(
        text_config=text.config.to_dict(), vision_config=vision | sizes | {"intermediate_size": 32}
    )
    model = transformers.Llama4ForConditionalGeneration(config)
    model.language_model.load_state_dict(text.state_dict())
    return model


@recorded("peft_experts", CASES)
def pefts(case, scratch):
    model = their_model(write_model(scratch / "base", options(family_of(case))))
    bare = their_logits(model)
    model = with_vision(model) if case == "llama4" else model
    logits = their_logits(train_with_peft(model, scratch / "adapter", **CASES[case]))
    assert np.abs(logits - bare).max() > 0.05
    return to_record(scratch / "adapter") | {"logits": logits[COLUMNS]}


@pytest.mark.parametrize("case", quick_only(CASES, "llama4_text"))
def test_pefts_adapter_gives_pefts_logits(case, tmp_path):
    base = write_model(tmp_path / "base", options(family_of(case)))
    llm = load(base, adapter=write_recorded(tmp_path / "adapter", pefts(case)), max_seq_len=64)
    assert_close(llm.logits(IDS)[COLUMNS], pefts(case)["logits"])


@pytest.mark.parametrize("case", CASES)
def test_pefts_tensors_are_written_back_as_they_were(case, tmp_path):
    config, theirs = config_of(tmp_path, family_of(case)), tmp_path / "theirs"
    adapter = read_adapter(write_recorded(theirs, pefts(case)), config)
    write_adapter(adapter, config, tmp_path / "ours", None, False)
    text = {k.replace("language_model.", ""): x for k, x in read_tensors(theirs).items()}
    text = {key: tensor for key, tensor in text.items() if "vision_model" not in key}
    np.testing.assert_equal(read_tensors(tmp_path / "ours"), text)
    assert read_adapter(tmp_path / "ours", config).loras.keys() == adapter.loras.keys()
    for module, lora in read_adapter(tmp_path / "ours", config).loras.items():
        assert lora.scale == pytest.approx(adapter.loras[module].scale)


def trained(config, **settings):
    """A new adapter, as if it had been trained."""
    new = initial_adapter(config, TrainingOptions(rank=3, **settings))
    loras = {m: LowRank(x.a, 0.1 * noise(m, x.b.shape), x.scale) for m, x in new.loras.items()}
    return dataclasses.replace(new, loras=loras)


TARGETS = ["attention,mlp,router", "gate", "up,down", "router"]


@pytest.mark.parametrize("targets", TARGETS)
def test_our_adapter_is_read_back_the_same(targets, tmp_path):
    config = config_of(tmp_path, "llama4_text")
    for adapter in (
        initial_adapter(config, TrainingOptions(targets=targets)),
        trained(config, targets=targets, dropout=0.25),
    ):
        write_adapter(adapter, config, tmp_path / "ours", None, True)
        found = read_adapter(tmp_path / "ours", config)
        assert (found.digest(), found.dropout) == (adapter.digest(), adapter.dropout)


@pytest.mark.slow
@pytest.mark.parametrize("family", MIXTURES)
def test_peft_opens_our_adapter_and_agrees_with_our_merge(family, tmp_path):
    base, ours = write_model(tmp_path / "base", options(family)), tmp_path / "ours"
    config = read_config(base)
    adapters = [trained(config, targets=targets, dropout=0.25) for targets in TARGETS[:3]]
    # One layer lacks its gate's and another its router's, and one up has a scale of its own.
    layer, up = "blocks.1.mlp", "blocks.1.mlp.experts.up"
    uneven = {m: x for m, x in adapters[0].loras.items() if m != f"{layer}.router"}
    uneven.pop("blocks.0.mlp.experts.gate", None)
    uneven[up] = dataclasses.replace(uneven[up], scale=0.7)
    router = {f"{layer}.router.weight": noise(layer, (config.moe.n_experts, config.dim))}
    dense = {m: x for m, x in uneven.items() if x.a.ndim == 2 and "router" not in m}
    for adapter in (*adapters[1:], Adapter(uneven, router, 0.25), Adapter(dense)):
        write_adapter(adapter, config, ours, None, True)
        merged = convert(base, tmp_path / "merged", adapter=ours, to="hf", overwrite=True)
        adapted = open_with_peft(base, ours)
        assert sum("lora_" in name for name, _ in adapted.named_parameters()) == sum(
            "lora_" in key for key in read_tensors(ours)
        )
        assert_close(their_logits(adapted), their_logits(their_model(merged)))


def test_factors_that_another_program_filled_in_are_all_used(tmp_path):
    config, ours = config_of(tmp_path, "olmoe"), tmp_path / "ours"
    write_adapter(trained(config, targets="gate"), config, ours, None, False)
    with safetensors.safe_open(ours / "adapter_model.safetensors", "numpy") as file:
        metadata = file.metadata()
    filled = {key: tensor + 1 for key, tensor in read_tensors(ours).items()}
    safetensors.numpy.save_file(filled, ours / "adapter_model.safetensors", metadata)
    assert (read_adapter(ours, config).loras["blocks.0.mlp.experts.up"].b == 1).all()


def write_by_hand(folder, tensors, **settings):
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 6} | settings
    return write_recorded(folder, tensors | {"config": config})


def factors(path, rank, rows, columns):
    shapes = {"lora_A": (rank, columns), "lora_B": (rows, rank)}
    return {f"{LAYERS}.{path}.{x}.weight": 0.1 * noise(path + x, s) for x, s in shapes.items()}


@pytest.mark.parametrize(
    ("family", "mlp", "names"),
    [
        ("mixtral", "block_sparse_moe", ("w1", "w3", "w2")),
        slow("qwen3_moe", "mlp", ("gate_proj", "up_proj", "down_proj")),
    ],
)
def test_a_lora_for_each_of_some_experts_is_merged_and_written_back(family, mlp, names, tmp_path):
    config = dataclasses.replace(NARROW, family=family)
    base, expected = write_converted(tmp_path / "base", config), random_tensors(config)
    (gate, up, down), tensors = names, {}
    for ours, expert, theirs, rank, alpha in [
        ("0.mlp.experts.gate", 1, f"0.{mlp}.experts.1.{gate}", 2, 6),
        ("0.mlp.experts.gate", 3, f"0.{mlp}.experts.3.{gate}", 5, 6),
        ("0.mlp.experts.up", 4, f"0.{mlp}.experts.4.{up}", 2, 1),
        ("1.mlp.experts.down", 0, f"1.{mlp}.experts.0.{down}", 2, 6),
        ("1.mlp.router", ..., f"1.{mlp}.gate", 2, 6),
    ]:
        matrix = expected[f"blocks.{ours}.weight"][expert]
        tensors |= (own := factors(theirs, rank, *matrix.shape))
        a, b = own.values()
        matrix += alpha / rank**0.5 * b @ a
    settings = {"rank_pattern": {r"experts\.3\..*": 5}, "alpha_pattern": {up: 1}}
    theirs = write_by_hand(tmp_path / "theirs", tensors, use_rslora=True, **settings)
    write_adapter(read_adapter(theirs, config), config, tmp_path / "ours", None, False)
    for adapter in (theirs, tmp_path / "ours"):
        merged = convert(base, adapter.with_suffix(".merged"), adapter=adapter, verify=True)
        for name, tensor in dequantized(merged, None).items():
            assert_close(tensor, expected[name], 1e-6, name)


@pytest.mark.parametrize(
    ("family", "parameter", "width", "version"),
    [
        ("llama4_text", "1.feed_forward.experts.gate_up_proj", 40, None),
        ("granitemoe", "1.block_sparse_moe.input_linear.weight", 40, None),
        ("olmoe", "1.mlp.experts.gate_up_proj", 32, "0.19.0"),  # which is square
    ],
)
def test_peft_before_0_19_1_had_its_factors_the_other_way_round(
    family, parameter, width, version, tmp_path
):
    config = config_of(tmp_path, family, intermediate_size=width)
    count, is_llama4 = config.moe.n_experts, family == "llama4_text"
    first, second = (64, 2 * width) if is_llama4 else (2 * width, 64)
    tensors = factors(parameter.rpartition(".")[0], 2 * count, second, first)
    a, b = tensors.values()
    change = 3 * np.einsum("ore,eri->eio", b.reshape(-1, 2, count), a.reshape(count, 2, -1))
    folder = write_by_hand(
        tmp_path / "a", tensors, target_parameters=[parameter], peft_version=version
    )
    found = np.concatenate(
        [x.scale * x.b @ x.a for x in read_adapter(folder, config).loras.values()], 1
    )
    assert_close(found.mT if is_llama4 else found, change, 1e-6)


@pytest.mark.parametrize(
    ("tensors", "settings", "message"),
    [
        (
            {f"{LAYERS}.0.mlp.experts.down_proj": np.ones(1)},
            {"modules_to_save": ["experts"]},
            r"replaces .*experts\.down_proj, but modules_to_save is not supported on routed",
        ),
        (factors("0.mlp.experts.5.up_proj", 2, 40, 64), {}, r"no place for .*experts\.5\.up_proj"),
        (
            factors("0.mlp.experts.0.up_proj", 2, 40, 64),
            {"target_modules": ["up_proj"]},
            r"lacks .*0\.mlp\.experts\.1\.up_proj",
        ),
        (factors("0.mlp.experts", 10, 64, 40), {}, r"no place for .*0\.mlp\.experts\.lora_A"),
        (
            factors("0.mlp.experts", 10, 64, 40),
            {"target_parameters": ["down_proj"]},
            r"lacks .*1\.mlp\.experts\.lora_A",
        ),
        (
            factors("0.mlp.experts", 8, 64, 40),
            {"target_parameters": ["down_proj"]},
            r"is \(8, 40\), where .* need \(10, 40\)",
        ),
        ({}, {"target_parameters": "down_proj"}, "target_parameters must be a list"),
    ],
)
def test_what_does_not_fit_the_experts_is_refused(tensors, settings, message, tmp_path):
    with pytest.raises(jaxllama.Error, match=message):
        read_adapter(
            write_by_hand(tmp_path / "a", tensors, **settings), config_of(tmp_path, "olmoe")
        )


def test_gate_never_means_the_router(tmp_path):
    def named(config, targets):
        return {module.split(".mlp.")[1] for module in target_modules(config, targets)}

    llama4, mixtral = config_of(tmp_path, "llama4_text"), config_of(tmp_path, "mixtral")
    gates = {"gate", "experts.gate", "shared.gate"}
    assert named(llama4, "gate") == named(llama4, "gate_proj") == gates
    assert named(llama4, "mlp") == named(llama4, "gate,up,down")
    assert named(llama4, "shared,router") == {"router", "shared.gate", "shared.up", "shared.down"}
    assert named(llama4, "experts") == named(mixtral, "mlp") == named(mixtral, "gate_up_proj,w2")
    assert named(mixtral, "gate") == named(mixtral, "w1") == {"experts.gate"}
    with pytest.raises(jaxllama.Error, match=r"no matrix 'shared'.* experts, router, embed"):
        target_modules(mixtral, "shared")
    with pytest.raises(jaxllama.Error, match=r"no matrix 'experts'.*down\), embed"):
        target_modules(read_config(TINY), "experts")


@pytest.mark.parametrize(
    ("config", "settings"),
    [
        slow(
            dataclasses.replace(NARROW, family="olmoe"), {"mesh": "tensor=3", "reproducible": True}
        ),
        slow(
            dataclasses.replace(MIXED, family="llama4_text"),
            {"mesh": "stage=2", "quantize": "int4"},
        ),
    ],
)
def test_a_mesh_applies_an_adapter_and_saves_it_merged(config, settings, tmp_path):
    base = write_converted(tmp_path / "base", config)
    adapter = trained(config, targets="attention,mlp,router")
    write_adapter(adapter, config, tmp_path / "adapter", None, False)
    tensors = dequantized(base, settings.get("quantize"))
    for module, lora in adapter.loras.items():
        tensors[f"{module}.weight"] = tensors[f"{module}.weight"] + lora.scale * lora.b @ lora.a

    llm = load(base, adapter=tmp_path / "adapter", **settings)
    logits = llm.logits(IDS[:30])
    assert_close(logits, numpy_logits(config, tensors, IDS[:30]))
    if "reproducible" in settings:
        np.testing.assert_array_equal(llm.logits(IDS)[:30], logits)
    llm.save_adapter(tmp_path / "again")
    assert read_adapter(tmp_path / "again", config).digest() == adapter.digest()
    llm.save(tmp_path / "saved")
    for name, tensor in dequantized(tmp_path / "saved", None).items():
        assert_close(tensor, tensors[name], 1e-6, name)
