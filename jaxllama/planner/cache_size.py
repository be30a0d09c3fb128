"""The default size of the KV cache. Bytes are those of one device."""

import dataclasses

from jaxllama.distributed import gpu_memory
from jaxllama.model import PAGE_SIZE
from jaxllama.planner.memory import MemoryEstimate, Workload
from jaxllama.utils.arithmetic import leading_bits

# Of what the weights and the largest step leave on a GPU.
USERS_SHARE = 1 / 5  # for a Python program's own arrays
OTHERS_SHARE = 1 / 2  # for other processes, if the user has told JAX not to preallocate
# Cached prefixes come to fill any cache. So unless the user has sized the batch, a CPU's holds no
# more than the larger of these, in each replica. Rows that are all longer must wait.
_CPU_ROWS, _CPU_TOKENS = 8, 65536


def on_cpu(workload: Workload, estimate: MemoryEstimate, free_bytes: int) -> int:
    """Over all replicas: what a full batch needs, but at most half of the free memory."""
    # The size is part of each compiled program, so it must not follow small changes in memory.
    room = leading_bits(free_bytes // 2 // estimate.token_bytes, 3)
    if workload.max_batch_size is None:
        room = min(room, max(_CPU_ROWS * workload.row_tokens, _CPU_TOKENS, _whole_row(workload)))
    return _within(workload, estimate, room)


def on_gpu(workload: Workload, estimate: MemoryEstimate, room_bytes: int) -> int:
    """Over all replicas: what a full batch needs, or else all the room."""
    room = max(0, room_bytes) // estimate.token_bytes
    rounded = max(leading_bits(room, 5), min(room // PAGE_SIZE * PAGE_SIZE, _whole_row(workload)))
    return _within(workload, estimate, rounded // PAGE_SIZE * PAGE_SIZE)


def spare_bytes(workload: Workload, estimate: MemoryEstimate, room: int, from_python: bool) -> int:
    """The part of a GPU's `room` that caches leave alone, as far as one whole row allows."""
    share = USERS_SHARE if from_python else 0
    share = share if gpu_memory.is_preallocated() else OTHERS_SHARE
    return max(0, min(int(share * room), room - row_bytes(workload, estimate)))


def row_bytes(workload: Workload, estimate: MemoryEstimate) -> int:
    return _whole_row(workload) * estimate.token_bytes


def _whole_row(workload: Workload) -> int:
    return dataclasses.replace(workload, whole_rows=True).row_tokens


def _within(workload: Workload, estimate: MemoryEstimate, room: int) -> int:
    # A row that must keep its pages, as one with a penalty does, should still be able to run.
    wanted = max(estimate.step.rows * workload.row_tokens, _whole_row(workload))
    return min(wanted, max(PAGE_SIZE, room)) * estimate.sizes["data"]
