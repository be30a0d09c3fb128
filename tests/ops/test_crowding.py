"""The rule by which the thread pool gives way to other processes, on a made-up clock."""

import shutil
import subprocess

import pytest
from support import ROOT

# Jobs follow each other for 20 s. While there are more threads than free cores, either one in 10
# stalls for 4 ms, or the workers miss most of them. With two threads, one in 200 stalls for 9 ms
# in any case, as on a busy host. Prints the mean threads in each half of that time.
PROGRAM = """
#include <cstdio>
#include <cstdlib>
#include "crowding.h"
using namespace std::chrono_literals;
int main(int, char** words) {
  jaxllama::Crowding crowding(std::atoi(words[1]));
  auto now = jaxllama::Crowding::Clock::time_point{} + 1h;
  for (int half = 0, job = 0; half < 2; ++half) {
    double threads = 0;
    for (const auto end = now + 10s; now < end; ++job) {
      const bool crowded = crowding.threads() > std::atoi(words[2 + half]);
      const bool stalls = crowded && *words[4] == 's' && job % 10 == 0;
      const int own = crowded && *words[4] == 'm' && job % 4 ? 256 : 256 / crowding.threads();
      const auto wait = job % 200 == 7 && *words[1] == '2' ? 9000us : stalls ? 4000us : 5us;
      threads += crowding.threads() * (100us + wait) / 10.0s;
      crowding.Note(now += 100us + wait, {256, own, 100us, wait});
    }
    std::printf("%f ", threads);
  }
}
"""


@pytest.mark.skipif(not shutil.which("c++"), reason="no C++ compiler")
def test_threads_follow_the_free_cores(tmp_path):
    kernels, program = ROOT / "jaxllama/ops/cpu/kernels", tmp_path / "crowding"
    command = ["c++", "-std=c++17", f"-I{kernels}", "-o", program, "-x", "c++", "-"]
    subprocess.run(command, input=PROGRAM, text=True, check=True)

    def threads(*arguments):
        return [*map(float, subprocess.check_output([program, *map(str, arguments)]).split())]

    for symptom in ("stalls", "misses"):
        assert threads(2, 2, 2, symptom) == pytest.approx([2, 2], abs=0.01)
        crowded, freed = threads(2, 1, 2, symptom)
        assert crowded < 1.1 and freed > 1.69  # it tries again within 3 s
        assert threads(32, 20, 20, symptom) == pytest.approx([20, 20], abs=2)
