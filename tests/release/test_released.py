"""What a release offered still exists, takes the same arguments and gives the same results."""

import json

import pytest
from release import released
from support import ROOT, assert_close, quick_only

RELEASES = sorted((ROOT / "tests" / "data" / "released").glob("*.json"))
QUICK = ("generation", "inspection", "stored_int4")
# CHANGELOG.md has each.
NEW_DEFAULTS = {
    "jaxllama serve --max_requests": None,
    "jaxllama finetune --learning_rate": None,
    ("jaxllama.LLM.finetune", "learning_rate"): "None",
}


@pytest.fixture(params=RELEASES, ids=lambda path: path.stem)
def release(request):
    return json.loads(request.param.read_text())


def accepts_every_call(new, old):
    def by_position(parameters):
        return [p for p in parameters if "POSITIONAL" in p[1]]

    added = [p for p in new if p not in old]
    return (
        all(p in new for p in old)
        and by_position(new)[: len(by_position(old))] == by_position(old)
        and all(default != "required" or kind.startswith("VAR") for _, kind, default in added)
    )


def assert_same(got, expected, place):
    if isinstance(expected, dict):
        assert got.keys() >= expected.keys(), place
        for key in expected:
            assert_same(got[key], expected[key], f"{place}.{key}")
    elif isinstance(expected, list):
        assert len(got) == len(expected), place
        for i, pair in enumerate(zip(got, expected, strict=True)):
            assert_same(*pair, f"{place}[{i}]")
    elif isinstance(expected, float):
        assert_close(got, expected)
    else:
        assert got == expected, place


def test_names_and_signatures(release):
    now = released.names()
    assert now.keys() >= release["names"].keys()
    expected = {
        name: [[p, kind, NEW_DEFAULTS.get((name, p), default)] for p, kind, default in old]
        for name, old in release["names"].items()
        if old
    }
    changed = [name for name, old in expected.items() if not accepts_every_call(now[name], old)]
    assert changed == []


@pytest.mark.parametrize(
    ("new", "accepted"),
    [
        (lambda a, b=1, c=2, *, d=3: 0, True),
        (lambda a, c=2, b=1: 0, False),
        (lambda a, b=2: 0, False),
        (lambda a, *, b=1: 0, False),
        (lambda a, b=1, *, c: 0, False),
    ],
)
def test_a_changed_signature_is_noticed(new, accepted):
    old = released.signature(lambda a, b=1: 0)
    assert accepts_every_call(released.signature(new), old) == accepted


def test_flags_and_their_defaults(release):
    now = released.flags()
    for name, (kind, default) in release["flags"].items():
        default = NEW_DEFAULTS.get(name, default)
        # A plain string takes every value that an enum took.
        assert now.get(name) in ([kind, default], [kind.removesuffix(" enum"), default]), name


@pytest.mark.parametrize("name", quick_only(released.RESULTS, *QUICK))
def test_seeded_float32_results(name):
    recorded = {path.stem: json.loads(path.read_text())["results"] for path in RELEASES}
    versions = [version for version, results in recorded.items() if name in results]
    assert versions
    now = released.RESULTS[name]()
    for version in versions:
        assert_same(now, recorded[version][name], f"{name} in {version}")
