import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import ROOT

from jaxllama.ops import cpu

KERNELS = ROOT / "jaxllama" / "ops" / "cpu" / "kernels"


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("c++"), reason="no C++ compiler")
def test_no_kernel_touches_memory_outside_its_arrays(tmp_path):
    sources = [path for path in KERNELS.glob("*.cc") if path.stem not in ("handlers", "module")]
    # Optimising would take five times as long, and could only remove accesses.
    flags = ["-std=c++17", "-O0", "-fsanitize=address", "-fno-strict-aliasing", "-Wno-psabi"]
    driver, program = ROOT / "tests" / "ops" / "sanitized_kernels.cc", tmp_path / "kernels"

    def build(*arguments):
        command = ["c++", *flags, "-pthread", f"-I{KERNELS}", *arguments]
        subprocess.run(command, check=True, cwd=tmp_path)

    with ThreadPoolExecutor(os.cpu_count()) as threads:
        list(threads.map(lambda source: build("-c", source), [driver, *sources]))
    build(*tmp_path.glob("*.o"), "-o", program)

    def run(*arguments):
        env = os.environ | {"ASAN_OPTIONS": "detect_leaks=0"}  # the thread pool is never freed
        return subprocess.run([program, *arguments], env=env, capture_output=True, text=True)

    clean = run()
    assert (clean.returncode, tuple(clean.stdout.split())) == (0, cpu.variants()), clean.stderr
    assert "heap-buffer-overflow" in run("overrun").stderr
