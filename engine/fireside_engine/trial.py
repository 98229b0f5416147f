"""The child process that tries a card out: `python -m fireside_engine.trial QUESTION`, which is JSON.

It runs a sample of the model's own layers, so it meets the types, ops and sizes that the model will, and the kernels
that it compiles are in Triton's cache afterwards. verdicts.py is the other side.
"""

import json
import sys
import time
import timeit
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from fireside_engine import loading
from fireside_engine.backends.placement import sample
from fireside_engine.backends.torch.cards import describe
from fireside_engine.devices import Device, processor
from fireside_engine.errors import OutOfVideoMemory
from fireside_engine.files.shards import ModelFiles, join_tensors
from fireside_engine.inspector import examine, weigh
from fireside_engine.ops import Backend, Floats, Graph, Shortlist, Span
from fireside_engine.planner import DeviceChoice, MemoryPlan, default_threads, plan_on
from fireside_engine.runtime.pages import PoolSize, pages_for
from fireside_engine.runtime.shortlists import whole_row
from fireside_engine.verdicts import ANSWER

LENGTH, CHECKED = 96, 8  # tokens of the text, and the last of them, whose logits are compared
SEQUENCES = 3
# Of the relative error at the middle position, since rounding may swap two experts at a few. The processor's int8
# activations usually cost 1 to 3%. Where they cost more, plain float32 on the processor has the last word.
AGAINST_THE_CPU, AGAINST_FLOATS = 0.04, 0.015
MEASURED_SECONDS = 0.4


class Failed(Exception):
    pass


class Text:
    """Random tokens, which each of SEQUENCES reads into pages of its own."""

    def __init__(self, graph: Graph) -> None:
        self._tokens = np.random.default_rng(0).integers(graph.logits.width, size=LENGTH).tolist()
        pages, pools = pages_for(LENGTH), len(graph.state.windows)
        self._pages = np.tile(np.arange(SEQUENCES * pages, dtype=np.int32).reshape(-1, 1, pages), (1, pools, 1))
        self._slots = bool(graph.state.slot_size)
        counts = [SEQUENCES * pages] * pools + [SEQUENCES * self._slots]
        self.sizes = [PoolSize(count, 0, count) for count in counts]

    def span(self, sequence: int, start: int, end: int, wanted: int = 0) -> Span:
        return Span(self._tokens[start:end], start, wanted, self._pages[sequence], sequence if self._slots else -1, 0)


def _logits(backend: Backend, *spans: Span) -> list[Floats]:
    rows = backend.forward(spans)
    assert rows is not None
    print(flush=True)  # a sign of life: a slow computer may compile for many minutes in all
    for row in rows:
        if isinstance(row, Shortlist):
            whole = row.whole()
            listed = np.array_equal(np.flatnonzero(whole > row.floor), row.tokens)
            total = np.logaddexp.reduce(whole.astype(float))
            if not (listed and np.array_equal(whole[row.tokens], row.logits) and abs(row.log_total() - total) < 1e-3):
                raise Failed("its list of the likeliest tokens is wrong")
    return [whole_row(row).copy() for row in rows]


def _other_ways(backend: Backend, text: Text) -> Iterator[tuple[str, list[Floats]]]:
    """The same logits through the kernels for each size of batch. Steps that repeat are recorded and replayed."""
    known, last = LENGTH - CHECKED, range(LENGTH - CHECKED, LENGTH)
    _logits(backend, text.span(0, 0, known - 1, 1))
    _logits(backend, text.span(0, known - 1, known, 1))
    yield "one token at a time", [_logits(backend, text.span(0, at, at + 1, 1))[0] for at in last]
    _logits(backend, text.span(1, 0, 20, 1), text.span(2, 0, 20))
    _logits(backend, text.span(1, 20, 40))
    _logits(backend, text.span(1, 40, known), text.span(2, 20, known))
    steps = [_logits(backend, text.span(1, at, at + 1, 1), text.span(2, at, at + 1, 1)) for at in last]
    yield from (("two replies at a time", list(rows)) for rows in zip(*steps, strict=True))


def _error(got: list[Floats], wanted: list[Floats]) -> float:
    with np.errstate(all="ignore"):
        return float(np.median(np.linalg.norm(np.subtract(got, wanted), axis=1) / np.linalg.norm(wanted, axis=1)))


def _compare(got: list[Floats], wanted: list[Floats], what: str) -> None:
    if not (error := _error(got, wanted)) < AGAINST_FLOATS:
        raise Failed(f"{what} by {error:.1%}" if np.isfinite(error) else "it computed values that are not numbers")


def _step_seconds(backend: Backend, text: Text) -> float:
    times = [time.perf_counter()]
    while len(times) < 4 or times[-1] - times[0] < MEASURED_SECONDS:
        backend.forward([text.span(0, LENGTH - 1, LENGTH, 1)])
        times.append(time.perf_counter())
    return float(np.quantile(np.diff(times), 0.25))  # other programs only ever slow a step down


def _prompt_seconds(backend: Backend, text: Text) -> float:
    return min(timeit.repeat(lambda: backend.forward([text.span(0, 0, LENGTH, 1)]), number=1, repeat=2))


def try_out(path: str, card: Device, kernels: str) -> dict[str, Any]:
    files = ModelFiles(path)
    info, graph = examine(files.headers, files.name)
    graph = sample(graph)
    info = replace(info, portions=weigh(graph, join_tensors(files.headers, files.name)), state=graph.state)
    text, step_bytes = Text(graph), sum(each.step_bytes for each in info.portions)

    def planned(device: Device, kernels: str = "") -> MemoryPlan:
        plan = plan_on(DeviceChoice(device, "", kernels), info, LENGTH, 512, None)
        if plan.device != device:
            raise OutOfVideoMemory(plan.reason)
        return plan

    def load(plan: MemoryPlan) -> "closing[Backend]":
        return closing(loading.build(plan, graph, files, text.sizes, default_threads(), lambda stage, fraction: None))

    with load(tried := planned(card, kernels)) as backend:
        read = _logits(backend, text.span(0, 0, LENGTH, CHECKED))
        for way, logits in _other_ways(backend, text):
            _compare(logits, read, f"its results for {way} differ from those for a prompt")
        card_speed, card_prompt = step_bytes / _step_seconds(backend, text), _prompt_seconds(backend, text)
    with load(planned(processor())) as backend:
        wanted = _logits(backend, text.span(0, 0, LENGTH, CHECKED))
        cpu_speed, cpu_prompt = step_bytes / _step_seconds(backend, text), _prompt_seconds(backend, text)
    if not _error(read, wanted) < AGAINST_THE_CPU:
        with load(planned(replace(processor(), kind="cuda", simulated=True), "plain")) as backend:
            wanted = _logits(backend, text.span(0, 0, LENGTH, CHECKED))
        _compare(read, wanted, "its results differ from the processor's")
    found = {"card_speed": card_speed, "cpu_speed": cpu_speed, "prompts": cpu_prompt / card_prompt}
    if tried.moved:  # those portions were neither checked nor timed
        found["enough"] = max(tried.video + info.portions[tried.moved - 1].card_bytes, 1.1 * card.free)
    return found


def answer(question: dict[str, Any]) -> dict[str, Any]:
    try:
        if "describe" in question:
            return describe(question["describe"])
        return try_out(question["path"], Device(**question["card"]), question["kernels"])
    except Exception as error:  # whatever it is, it is a no
        lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
        passing = isinstance(error, OutOfVideoMemory | OSError | MemoryError)  # a full card or disk may be emptied
        return {"problem": lines[0].rstrip(".")[:300]} | ({"passing": True} if passing else {})


if __name__ == "__main__":
    print(f"\n{ANSWER}{json.dumps(answer(json.loads(sys.argv[1])))}")
