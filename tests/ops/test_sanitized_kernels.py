import os
import shutil
import subprocess

import pytest
from support import ROOT

from jaxllama.ops import cpu

KERNELS = ROOT / "jaxllama" / "ops" / "cpu" / "kernels"


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("c++"), reason="no C++ compiler")
def test_no_kernel_touches_memory_outside_its_arrays(tmp_path):
    sources = [path for path in KERNELS.glob("*.cc") if path.stem not in ("handlers", "module")]
    flags = ["-std=c++17", "-O1", "-fsanitize=address", "-fno-strict-aliasing", "-Wno-psabi"]
    driver, program = ROOT / "tests" / "ops" / "sanitized_kernels.cc", tmp_path / "kernels"
    command = ["c++", *flags, "-pthread", f"-I{KERNELS}", driver, *sources, "-o", program]
    subprocess.run(command, check=True)

    def run(*arguments):
        env = os.environ | {"ASAN_OPTIONS": "detect_leaks=0"}  # the thread pool is never freed
        return subprocess.run([program, *arguments], env=env, capture_output=True, text=True)

    clean = run()
    assert (clean.returncode, tuple(clean.stdout.split())) == (0, cpu.variants()), clean.stderr
    assert "heap-buffer-overflow" in run("overrun").stderr
