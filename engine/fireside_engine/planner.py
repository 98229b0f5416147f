"""Context, memory and threads are settled here, before anything is loaded."""

import math
from dataclasses import dataclass
from pathlib import Path

import psutil

from fireside_engine.inspector import ModelInfo
from fireside_engine.runtime.pages import unit_bytes, units_needed

DEFAULT_CONTEXT = 8192
SMALLEST_DEFAULT_CONTEXT = 1024
PROCESS_BYTES = 110 << 20  # Python, its libraries and the kernels
TOKEN_BYTES = 250  # for each token of the vocabulary, in the tokenizer


@dataclass(frozen=True)
class MemoryPlan:
    """Bytes, for one conversation that fills its context."""

    context_size: int
    weights: int
    cache: int
    scratch: int
    available: int

    @property
    def total(self) -> int:
        return self.weights + self.cache + self.scratch

    @property
    def fits(self) -> bool:
        return self.total <= self.available


def plan_memory(info: ModelInfo, context_size: int | None = None, batch_size: int = 512) -> MemoryPlan:
    """Without a context size, the largest usual one that leaves a tenth of the free memory alone."""
    available = available_memory()
    scratch = PROCESS_BYTES + TOKEN_BYTES * info.vocabulary + min(batch_size, 512) * info.row_bytes

    def plan(size: int) -> MemoryPlan:
        units = zip(unit_bytes(info.state), units_needed(info.state, size), strict=True)
        return MemoryPlan(size, info.weight_bytes, sum(each * count for each, count in units), scratch, available)

    if context_size is None:
        context_size = min(info.trained_context, DEFAULT_CONTEXT)
        while context_size > SMALLEST_DEFAULT_CONTEXT and plan(context_size).total > 0.9 * available:
            context_size = max(context_size // 2, SMALLEST_DEFAULT_CONTEXT)
    return plan(context_size)


def available_memory() -> int:
    return int(psutil.virtual_memory().available)


def default_threads(system: Path = Path("/sys")) -> int:
    """One for each physical core that this process may use, within its CPU quota.

    Threads steal work, so slow cores beside fast ones help and need not be told apart. Past 16, memory is the limit.
    """
    process, cores = psutil.Process(), psutil.cpu_count(logical=False) or psutil.cpu_count() or 1
    allowed = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else cores
    return max(1, min(cores, allowed, _cpu_quota(system / "fs" / "cgroup" / "cpu.max"), 16))


def _cpu_quota(limit: Path) -> int:
    try:
        quota, period = limit.read_text().split()
        return math.floor(int(quota) / int(period))
    except (OSError, ValueError):  # no container, or the quota is "max"
        return 1 << 16
