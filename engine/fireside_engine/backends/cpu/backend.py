"""The CPU back end: plan, compile, load, and then run one program for every batch."""

from collections.abc import Sequence

import numpy as np

from fireside_engine.backends.cpu.inputs import WANTED_ROWS, Inputs
from fireside_engine.backends.cpu.library import Library, choose_target
from fireside_engine.backends.cpu.memory import allocate, round_up
from fireside_engine.backends.cpu.plan import Plan
from fireside_engine.backends.cpu.program import Program
from fireside_engine.backends.cpu.team import SERVE, Team
from fireside_engine.files.shards import ModelFiles
from fireside_engine.ops import Experts, Floats, Graph, Span
from fireside_engine.requests import Progress

# Rows in one pass; a larger batch takes several. Few keep the activations in the cache, but experts divide them up.
DENSE_ROWS, EXPERT_ROWS = 256, 512


class CpuBackend:
    def __init__(
        self, graph: Graph, files: ModelFiles, context: int, capacities: Sequence[int], threads: int, report: Progress
    ) -> None:
        """`capacities` are the pages of each pool, and then the slots."""
        state = graph.state
        shapes = [*((size, np.float16) for size in state.page_sizes), (state.slot_size, np.float32)]
        self._pools = [
            allocate(capacity * size, kind)[: capacity * size].reshape(capacity, size)
            for capacity, (size, kind) in zip(capacities, shapes, strict=True)
        ]
        has_experts = any(isinstance(op, Experts) for op in graph.ops)
        self._inputs = Inputs(EXPERT_ROWS if has_experts else DENSE_ROWS, context)
        target = choose_target(report)
        plan = Plan(graph, files, self._inputs, self._pools, target.dot)
        self._library = Library(target, [SERVE, *plan.kernels()], threads, report)
        plan.weights.load(files, self._library, threads, lambda fraction: report("Loading weights", fraction))
        self._program = Program(plan.tasks, plan.logits, self._library)
        self._logits = self._program.rows(plan.logits, WANTED_ROWS)[:, : graph.logits.width]
        self._scratch_bytes = round_up(plan.scratch_bytes, 4096)
        self._team = Team(self._library, self._program.words, threads, self._scratch_bytes)

    @property
    def threads(self) -> int:
        return self._team.threads

    @threads.setter
    def threads(self, count: int) -> None:
        if count != self.threads:
            self._team.close()
            self._team = Team(self._library, self._program.words, count, self._scratch_bytes)

    def forward(self, batch: Sequence[Span]) -> Floats | None:
        passes, results = list(self._inputs.passes(batch)), []
        for spans in passes:
            self._inputs.fill(spans, self._team.threads)
            if not self._team.run():
                return None
            logits = self._logits[: self._inputs.wanted.count[0]]
            if len(passes) == 1:
                return logits
            results.append(logits.copy())
        return np.concatenate(results)

    def interrupt(self, stop: bool) -> None:
        self._team.interrupt(stop)

    def copy(self, pool: int, source: int, target: int) -> None:
        self._pools[pool][target] = self._pools[pool][source]

    def close(self) -> None:
        self._team.close()
        del self._program, self._logits, self._pools, self._inputs
