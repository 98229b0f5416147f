"""The CPU back end: plan, compile, load, and then run one program for every batch."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fireside_engine.backends.cpu import shortlists
from fireside_engine.backends.cpu.inputs import Inputs
from fireside_engine.backends.cpu.library import Library, cache_folder, choose_target
from fireside_engine.backends.cpu.memory import allocate, round_up
from fireside_engine.backends.cpu.plan import Plan
from fireside_engine.backends.cpu.program import Program
from fireside_engine.backends.cpu.team import SERVE, Team
from fireside_engine.backends.stages import Stage, cut, passes
from fireside_engine.files.shards import ModelFiles
from fireside_engine.ops import PAGE, Experts, Floats, Graph, Logits, Op, Remember, Shortlist, Span
from fireside_engine.requests import Progress

# Rows in one pass; a larger batch takes several. Few keep the activations in the cache, but experts divide them up.
DENSE_ROWS, EXPERT_ROWS = 256, 512


class CpuBackend:
    def __init__(
        self,
        graph: Graph,
        files: ModelFiles,
        context: int,
        capacities: Sequence[int],
        threads: int,
        report: Progress,
        stages: Sequence[Stage] = (),
    ) -> None:
        """`capacities` are the pages of each pool, and then the slots. `stages` are its share of a split model."""
        state = graph.state
        shapes = [*((size, np.float16) for size in state.page_sizes), (state.slot_size, np.float32)]
        self._pools = [
            allocate(capacity * size, kind)[: capacity * size].reshape(capacity, size)
            for capacity, (size, kind) in zip(capacities, shapes, strict=True)
        ]
        has_experts = any(isinstance(op, Experts) for op in graph.ops)
        self._inputs = Inputs(EXPERT_ROWS if has_experts else DENSE_ROWS, context)
        target = choose_target(report)
        self.signature, self._places = cache_folder(target).name, graph.places
        self.capacity, self._stages = self._inputs.every.capacity, stages or cut(graph)
        plan = Plan(graph, self._stages, files, self._inputs, self._pools, target.dot)
        self._library = Library(target, [SERVE, *shortlists.KERNELS, *plan.kernels()], threads, report)
        plan.weights.load(files, self._library, threads, lambda fraction: report("Loading weights", fraction))
        self._program, self._routines = Program(plan.routines.values(), self._library), plan.routines
        self._counts = {op: plan.row_set(op).count for stage in self._stages for op in stage.results}
        self._shortlist = shortlists.Shortlister(self._library)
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

    def forward(self, batch: Sequence[Span]) -> Logits | None:
        parts, results = list(passes(batch, self.capacity)), list[Floats | Shortlist]()
        for spans in parts:
            self.begin(spans)
            if not (values := self.run(self._stages[0], {})):
                return None
            (logits,) = values.values()
            results += map(self._shortlist, logits if len(parts) == 1 else logits.copy())
        return results

    def begin(self, spans: Sequence[Span]) -> None:
        self._inputs.fill(spans, self._team.threads)

    def run(self, stage: Stage, values: Mapping[Op, Floats]) -> dict[Op, Floats] | None:
        """One stage of the pass that has begun. Its results are valid until the next; None if it was interrupted."""
        routine, rows = self._routines[stage], self._program.rows
        for op, view in routine.given.items():
            rows(view, *values[op].shape)[:] = values[op]
        if not self._team.run(self._program.starts[routine]):
            return None
        return {op: rows(view, self._counts[op][0], op.width) for op, view in routine.results.items()}

    def interrupt(self, stop: bool) -> None:
        self._team.interrupt(stop)

    def copy(self, pool: int, source: int, target: int) -> None:
        self._pools[pool][target] = self._pools[pool][source]

    def read(self, pool: int, units: NDArray[np.int32], filled: int = PAGE) -> NDArray[Any]:
        data = self._pools[pool][units]
        for op, (own, offset) in self._places.items():
            if own == pool and isinstance(op, Remember) and filled < PAGE:
                heads = data[-1:, offset:][:, : 2 * PAGE * op.width].reshape(-1, 2, PAGE * op.head)
                heads[:, 0].reshape(-1, op.head, PAGE)[:, :, filled:] = heads[:, 1, filled * op.head :] = 0
        return data

    def write(self, pool: int, units: NDArray[np.int32], data: memoryview) -> None:
        self._pools[pool][units] = np.frombuffer(data, self._pools[pool].dtype).reshape(len(units), -1)

    def close(self) -> None:
        self._team.close()
        del self._program, self._routines, self._pools, self._inputs
