"""`make package-check`: each way of installing, in a new environment outside the checkout.

It downloads and compiles, so its name keeps it out of the other tests.
"""

import json
import os
import shutil
import subprocess
import sys

import pytest
from support import ROOT, TINY, load

PROMPT = "The cat sat"


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    return done


def commit(folder):
    """A repository of the files that git does not ignore, as they are now."""
    run("git", "init", "--bare", folder / "repository")
    git = "git", f"--git-dir={folder / 'repository'}", f"--work-tree={ROOT}"
    run(*git, "add", "--all", cwd=ROOT)
    author = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    run(*git, *author, "commit", "--no-gpg-sign", "--message=Snapshot", cwd=ROOT)
    return folder / "repository"


def build(folder, *flags):
    """The wheel is built from the sdist."""
    run("git", "clone", commit(folder), folder / "clone")
    # Optimising the kernels takes minutes, and has no bearing on what is packaged.
    (compiler := folder / "compiler").write_text('#!/bin/sh\nexec c++ "$@" -O0\n')
    compiler.chmod(0o755)
    command = sys.executable, "-m", "build", *flags, "--outdir", folder / "dist", folder / "clone"
    run(*command, env=os.environ | {"CXX": str(compiler)})
    shutil.rmtree(folder / "clone")
    return next((folder / "dist").glob("*.tar.gz" if flags else "*.whl"))


# The wheel's build covers compiling, since that goes from git through the sdist.
@pytest.mark.parametrize("way", ["wheel", "git without a compiler", "sdist without a compiler"])
def test_it_converts_and_generates(way, tmp_path):
    if way.startswith("git"):
        source = f"git+file://{commit(tmp_path)}"
    else:
        source = build(tmp_path) if way == "wheel" else build(tmp_path, "--sdist")
    compiles = "without" not in way
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    environment |= {} if compiles else dict.fromkeys(["CC", "CXX"], "/no/such/compiler")
    for name in ("PYTHONPATH", "XLA_FLAGS", "JAXLLAMA_CPU_KERNELS"):
        environment.pop(name, None)

    def installed(program, *arguments):
        return run(tmp_path / "env/bin" / program, *arguments, cwd=tmp_path, env=environment)

    run(sys.executable, "-m", "venv", tmp_path / "env")
    installed("pip", "install", "--no-compile", source)
    installed("jaxllama-convert", f"--input={TINY}", "--output=converted")
    flags = "--model=converted", "--dtype=float32", "--temperature=0", "--max_gen_len=8", "--json"
    done = installed("jaxllama", "generate", f"--prompt={PROMPT}", *flags)

    expected = load().generate(PROMPT, temperature=0, max_gen_len=8)
    assert json.loads(done.stdout)["tokens"] == expected.tokens
    assert done.stderr.count("kernels were not built") == (not compiles)
    assert (
        bool(json.loads(installed("jaxllama", "info", "--json").stdout)["cpu_kernels"]) == compiles
    )
    serve = [tmp_path / "env/bin/jaxllama", "serve", "--model=converted", "--port=0"]
    refusal = subprocess.run(serve, cwd=tmp_path, env=environment, capture_output=True, timeout=120)
    assert (refusal.returncode, b"[serve]" in refusal.stderr) == (1, True)
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    assert not list(packages.glob("torch*"))
    assert {"py.typed", "h100.txtpb"} <= {path.name for path in packages.glob("jaxllama/**/*")}
    shutil.rmtree(tmp_path / "env")
