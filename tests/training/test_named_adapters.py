"""An adapter for each row, against NumPy in float64 with each adapter merged into the weights."""

import dataclasses
import json
import shutil
import threading

import numpy as np
import pytest
from adapter_files import IDS, PATHS, TIED, dequantized, merged_logits, write_peft
from expert_models import MIXED, NARROW, numpy_logits, random_tensors, write_converted
from flax import nnx
from support import TINY, assert_close, load, log_softmax, random_ids, slow

import jaxllama
from jaxllama.checkpoint import open_checkpoint
from jaxllama.checkpoint.lazy import whole
from jaxllama.lora.adapter import Adapter, LowRank, matrices, target_modules
from jaxllama.lora.peft_format import write_adapter

DENSE = dataclasses.replace(NARROW, n_layers=3, moe=None)
N_TOKENS = jaxllama.load_tokenizer(TIED).vocab_size  # the rest of the embedding is never sampled
# Their families say how peft names the experts.
OLMOE = dataclasses.replace(NARROW, family="olmoe")
LLAMA4 = dataclasses.replace(MIXED, family="llama4_text")
GREEDY = {"temperature": 0, "ignore_eos": True, "max_gen_len": 5}
KINDS = {  # by name: the rank and the targets
    "wide": (12, "attention,mlp,embed,unembed"),
    "narrow": (2, "q,v"),
    "last": (5, "k,out,down,unembed"),
}
NAMES = [None, "wide", "narrow", "last", "wide", None]


class Case:
    """A model with its adapters on disk, and each one's merged weights."""

    def __init__(self, folder, config, quantize=None):
        self.config, self.folder = config, folder
        self.base = write_converted(folder / "base", config)
        tensors = dequantized(self.base, quantize) if quantize else random_tensors(config)
        self.merged = {None: tensors}
        for name, (rank, targets) in KINDS.items():
            self.write(name, rank, targets + ",router" * bool(config.moe and name == "wide"))

    def write(self, name, rank, targets):
        rng, sizes = np.random.default_rng(len(self.merged)), self.config.axis_sizes()
        loras, merged = {}, dict(self.merged[None])
        for module in target_modules(self.config, targets):
            *experts, rows, columns = (sizes[axis] for axis in matrices(self.config)[module])
            shapes = (*experts, rank, columns), (*experts, rows, rank)
            a, b = (rng.normal(0, 0.1, shape).astype("f4") for shape in shapes)
            loras[module], change = LowRank(a, b, 1.5), 1.5 * b.astype("f8") @ a
            key = f"{module}.weight"
            merged[key] = merged[key] + (change.T if module == "embed" else change)
        write_adapter(Adapter(loras), self.config, self.folder / name, None, False)
        self.merged[name] = merged
        return self.folder / name

    def load(self, **settings):
        llm = load(self.base, **settings)
        for name in KINDS:
            llm.load_adapter(self.folder / name, name)
        return llm

    def logprobs(self, name, ids):
        return log_softmax(numpy_logits(self.config, self.merged[name], ids))

    def check(self, name, done, atol=2e-4):
        ids = done.prompt_tokens + done.tokens
        expected = self.logprobs(name, ids[:-1])[-len(done.tokens) :, :N_TOKENS]
        assert done.tokens == expected.argmax(-1).tolist()
        assert_close(done.logprobs, expected.max(-1), atol)

    def check_batch(self, llm, names=NAMES, **options):
        prompts = [
            {"prompt": random_ids(20 + i % 3), "adapter_name": name} for i, name in enumerate(names)
        ]
        for name, done in zip(names, llm.generate(prompts, **GREEDY | options), strict=True):
            self.check(name, done)


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    return Case(tmp_path_factory.mktemp("named"), DENSE)


@pytest.fixture
def llm(case):
    with case.load() as model:
        yield model


@pytest.mark.parametrize(
    ("config", "settings"),
    [
        (DENSE, {}),
        (DENSE, {"mesh": "data=2,stage=2,tensor=2", "max_loras": 2}),
        slow(DENSE, {"mesh": "tensor=4", "quantize": "int4"}),
        slow(DENSE, {"mesh": "tensor=3", "reproducible": True}),
        slow(DENSE, {"draft": "lookup", "max_loras": 1}),
        slow(OLMOE, {"mesh": "tensor=3"}),
        slow(LLAMA4, {"mesh": "stage=2,tensor=3"}),
        slow(LLAMA4, {}),
    ],
)
def test_each_row_of_a_mixed_batch_gets_its_adapter_alone(config, settings, tmp_path):
    case = Case(tmp_path, config, settings.get("quantize"))
    with case.load(**settings) as llm:
        case.check_batch(llm)


def test_a_lone_row_and_a_row_with_no_cache(case, llm):
    for options in ({"max_gen_len": 12}, {"use_cache": False}):
        case.check("wide", llm.generate(IDS, adapter_name="wide", **GREEDY | options))


def test_scores_and_logits_take_each_prompts_adapter(case, llm):
    prompts = [{"prompt": IDS, "adapter_name": name} for name in NAMES] + [IDS]
    scores = llm.score(prompts, adapter_name="last")
    for name, score in zip([*NAMES, "last"], scores, strict=True):
        expected = case.logprobs(name, IDS)[np.arange(len(IDS) - 1), IDS[1:]]
        assert_close(score.logprobs, expected, 2e-4)
    assert_close(
        log_softmax(llm.logits(IDS, adapter_name="wide")), case.logprobs("wide", IDS), 2e-4
    )


@pytest.mark.slow
def test_so_do_whole_rows(case):
    prompts = [{"prompt": IDS, "adapter_name": name} for name in NAMES]
    with case.load(cache_tokens=16, mesh="data=2", max_loras=1) as llm:
        for name, logits in zip(NAMES, llm.logits(prompts), strict=True):
            assert_close(log_softmax(logits), case.logprobs(name, IDS), 2e-4)


def test_prefixes_are_shared_only_within_an_adapter(case, llm):
    def cached(name):
        done = llm.generate(random_ids(40), adapter_name=name, **GREEDY)
        case.check(name, done)
        return done.timing.cached_tokens

    assert [cached(name) for name in (None, "wide", "last", "wide", None)] == [0, 0, 0, 32, 32]
    llm.unload_adapter("wide")
    llm.load_adapter(case.folder / "narrow", "wide")
    again = llm.generate(random_ids(40), adapter_name="wide", **GREEDY)
    case.check("narrow", again)
    assert (again.timing.cached_tokens, cached("last")) == (0, 32)


def test_a_row_keeps_its_adapter_when_that_is_unloaded_and_the_rank_grows(case, llm):
    chunks = llm.stream(IDS, adapter_name="last", **GREEDY | {"max_gen_len": 60})
    assert next(chunks).completion is None
    for name in KINDS:
        llm.unload_adapter(name)
    assert llm.adapter_names == ()
    llm.load_adapter(case.write("greater", 17, "up"), "last")
    case.check("greater", llm.generate(IDS, adapter_name="last", **GREEDY))
    case.check("last", list(chunks)[-1].completion)


def test_any_number_of_no_greater_rank_compile_nothing(case, compiles):
    with load(case.base) as llm:
        llm.load_adapter(case.write("first", 12, "q"), "first")
        case.check_batch(llm, ["first"] * 11)
        compiles.clear()
        names = [f"more {i}" for i in range(10)]
        for i, name in enumerate(names):
            llm.load_adapter(case.write(name, 12 - i, ["mlp", "embed,unembed"][i % 2]), name)
        case.check_batch(llm, [None, *names])
        assert not compiles


def test_an_adapters_generation_config_gives_the_defaults_of_its_own_rows(case, llm, tmp_path):
    shutil.copytree(case.folder / "last", folder := tmp_path / "brief")
    stated = {"do_sample": False, "max_new_tokens": 3}
    (folder / "generation_config.json").write_text(json.dumps(stated))
    llm.load_adapter(folder, "brief")
    prompts = [{"prompt": IDS, "adapter_name": name} for name in ("brief", "last", None)]
    prompts.append(prompts[0] | {"max_gen_len": 4})
    done = llm.generate(prompts, ignore_eos=True, defaults={"max_gen_len": 6}, seed=0)
    assert [len(each.tokens) for each in done] == [3, 6, 6, 4]
    case.check("last", done[0])


def test_a_call_with_more_adapters_than_slots_fills_its_steps(case):
    with case.load(max_loras=1) as llm:
        prompts = [{"prompt": IDS, "adapter_name": name} for name in ("wide", "last")] * 3
        chunks = [chunk.index for chunk in llm.stream(prompts, **GREEDY)]
    assert chunks[:3] == [0, 2, 4]


def test_threads_with_adapters_of_their_own_share_steps(case, llm):
    llm.generate([IDS] * 4, **GREEDY)
    results, scheduler, sizes = {}, llm._engine.loop.core.scheduler, []
    schedule, together = scheduler.schedule, threading.Barrier(4)

    def watched(*arguments):
        step = schedule(*arguments)
        sizes.append(len({each.row.request.adapter for each in step.rows}) if step else 0)
        return step

    def run(name):
        chunks = llm.stream(IDS, adapter_name=name, **GREEDY | {"max_gen_len": 200})
        next(chunks)
        together.wait()
        results[name] = list(chunks)[-1].completion

    scheduler.schedule = watched
    threads = [threading.Thread(target=run, args=[name]) for name in (None, *KINDS)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert max(sizes) == len(results) == 4
    for name, done in results.items():
        case.check(name, done)


@pytest.mark.parametrize("config", [DENSE, slow(OLMOE)])
def test_a_named_adapter_takes_the_place_of_the_models_own(config, tmp_path):
    case = Case(tmp_path, config)
    with case.load(adapter=tmp_path / "wide") as llm:
        case.merged[None] = case.merged["wide"]
        case.check_batch(llm)


@pytest.mark.parametrize("dtype", ["bfloat16", slow("float16")])
def test_in_16_bits_it_is_as_near_as_the_models_own_adapter(case, dtype):
    with case.load(dtype=dtype) as llm:
        named = llm.logits(IDS, adapter_name="wide")
        llm.set_adapter(case.folder / "wide")
        errors = [log_softmax(x) - case.logprobs("wide", IDS) for x in (named, llm.logits(IDS))]
    assert errors[0].std() < 1.5 * errors[1].std()


@pytest.mark.parametrize(("base", "settings"), [(TIED, {}), slow(TINY, {"quantize": "int4"})])
def test_pefts_copy_of_a_table_is_taken_only_if_it_is_the_bases(base, settings, tmp_path):
    table = whole(open_checkpoint(base).tensors["embed.weight"]).astype("f4")
    key, ranks = f"base_model.model.{PATHS['embed']}.base_layer.weight", {"embed": 4, "unembed": 4}
    products = write_peft(tmp_path / "same", base, ranks, extra={key: table})
    # Too small a change to tell from rounding, but peft says that the table was trained.
    trained = {"extra": {f"base_model.model.{PATHS['unembed']}.weight": table * 1.001}}
    write_peft(tmp_path / "trained", base, {"embed": 4}, modules_to_save=["lm_head"], **trained)
    table[7] = table[8]
    write_peft(tmp_path / "other", base, ranks, extra={key: table})
    with load(base, **settings) as llm:
        for name in ("other", "trained"):
            with pytest.raises(jaxllama.Error, match=rf"{name} replaces (un)?embed\.weight"):
                llm.load_adapter(tmp_path / name, name)
        llm.load_adapter(tmp_path / "same", "same")
        if not settings:
            expected = merged_logits(products, lambda _: 2, base)
            assert_close(llm.logits(IDS, adapter_name="same"), expected)
        assert llm.adapter_names == ("same",)


def test_what_cannot_be_honoured_is_refused_by_name(case, llm, tmp_path):
    norm = {"base_model.model.model.norm.weight": np.ones(64, "f4")}
    write_peft(tmp_path, case.base, {}, extra=norm, modules_to_save=["norm"])
    mixed = [IDS, {"prompt": IDS, "adapter_name": "wid"}]
    for call, message in [
        (lambda: llm.generate(mixed), "Prompt 1: There is no adapter named 'wid'. Use 'wide', "),
        (lambda: llm.score(IDS, adapter_name=["wide"]), r"no adapter named \['wide'\]"),
        (lambda: llm.generate({**mixed[1], "adapter_name": ["wide"]}), "must be a string"),
        (lambda: llm.generate([], adapter_name="wid"), "no adapter named 'wid'"),
        (lambda: llm.embed([], adapter_name="wid"), "no adapter named 'wid'"),
        (lambda: llm.score({"prompt": IDS, "adapter": "wide"}), "Did you mean adapter_name"),
        (lambda: llm.finetune([{"text": "A", "adapter_name": "wide"}]), "'adapter_name' is not"),
        (lambda: llm.unload_adapter("none"), "no adapter named 'none'"),
        (lambda: llm.load_adapter(case.folder / "last", "wide"), "already named 'wide'"),
        (lambda: llm.load_adapter(case.folder / "last", ""), "name must be printable text"),
        (lambda: llm.load_adapter(None, "new"), "path of an adapter's folder"),
        (lambda: llm.load_adapter(tmp_path, "new"), r"replaces norm\.weight"),
        (lambda: llm.gradients({**mixed[1], "adapter_name": "wide"}, sum, "embed"), "set_adapter"),
    ]:
        with pytest.raises(jaxllama.Error, match=message):
            call()
    assert llm.adapter_names == tuple(KINDS)
    llm.set_adapter(tmp_path)
    with pytest.raises(jaxllama.Error, match="own adapter replaces a tensor of norm"):
        llm.generate(IDS, adapter_name="wide")
    llm.set_adapter(None)
    llm.model.blocks[0].mlp = nnx.Sequential(llm.model.blocks[0].mlp)
    with pytest.raises(jaxllama.Error, match="needs the modules as they were loaded"):
        llm.generate(IDS, adapter_name="wide")
    case.check(None, llm.generate(IDS, **GREEDY))
