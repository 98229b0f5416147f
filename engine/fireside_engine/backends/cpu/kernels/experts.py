"""Routing for mixtures of experts. Each row has `used` choices, and a choice becomes a slot in its expert's group."""

from typing import NamedTuple

from fireside_engine.backends.cpu.functions import exp
from fireside_engine.backends.cpu.kernels import LANES, Floats, Integers, Rows, Work, kernel
from fireside_engine.backends.cpu.kernels.batch import EXPERT, GROUP_COUNT, GROUP_FIELDS, GROUP_FIRST
from fireside_engine.backends.cpu.layout import GROUP
from fireside_engine.backends.cpu.simd import (
    Value,
    constant,
    f32,
    fma,
    i32,
    i64,
    loop,
    maximum,
    minimum,
    select,
    variable,
)


class Choices(NamedTuple):
    used: Value
    experts: Value
    chosen: Integers  # [row, rank]: the expert, and after `sort` the slot
    weights: Floats  # [row, rank]


@kernel
def route(work: Work, choices: Choices, scores: Rows, gains: Floats) -> None:
    """The best experts in order, the lowest of equals first, and the softmax over them."""
    left, first = work.scratch.view(f32), work.item * choices.used
    check = variable(constant(f32, 0.0, 8))  # stays 0 unless a score is no number

    def places(at: Value) -> Value:
        return constant(i32, range(8)) + at.to(i32)

    for at in loop(choices.experts, 8):
        real, part = places(at) < choices.experts.to(i32), (scores[work.item] + at).load(8)
        check.store(check.load() + select(real, part * 0.0, 0.0))
        (left + at).store(select(real, part, float("-inf")))
    for rank in loop(choices.used):
        top, index = variable(constant(f32, float("-inf"), 8)), variable((choices.experts - 1).to(i32).splat(8))
        for at in loop(choices.experts, 8):
            top.store(maximum(top.load(), (left + at).load(8)))
        best = top.load().fold(maximum)
        for at in loop(choices.experts, 8):
            index.store(minimum(index.load(), select((left + at).load(8).equals(best), places(at), 2**30)))
        expert = index.load().fold(minimum).to(i64)
        choices.chosen[first + rank], choices.weights[first + rank] = expert, best
        left[expert] = constant(f32, float("-inf"))
    highest, total = choices.weights[first], variable(check.load().fold())
    for at in loop(first + choices.used, start=first):
        choices.weights[at] = exp(choices.weights[at] - highest)
        total.store(total.load() + choices.weights[at])
    for at in loop(first + choices.used, start=first):
        choices.weights[at] = choices.weights[at] / total.load() * gains[choices.chosen[at]]


@kernel
def sort(work: Work, choices: Choices, count: Integers, order: Integers, groups: Integers, totals: Integers) -> None:
    """A counting sort of all choices by expert. order[slot] is the slot's row; totals are of slots, then of groups."""
    slots, next_slot = count[0] * choices.used, work.scratch.view(i64)
    for expert in loop(choices.experts):
        next_slot[expert] = constant(i64)
    for at in loop(slots):
        next_slot[choices.chosen[at]] += 1
    filled, made = variable(constant(i64)), variable(constant(i64))
    for expert in loop(choices.experts):
        start, end = filled.load(), filled.load() + next_slot[expert]
        for first in loop(end, GROUP, start=start):
            group = groups + made.load() * GROUP_FIELDS
            group[EXPERT], group[GROUP_FIRST], group[GROUP_COUNT] = expert, first, minimum(end - first, GROUP)
            made.store(made.load() + 1)
        next_slot[expert] = start
        filled.store(end)
    for at in loop(slots):
        expert = choices.chosen[at]
        slot = next_slot[expert]
        next_slot[expert], choices.chosen[at], order[slot] = slot + 1, slot, at // choices.used
    totals[0], totals[1] = slots, made.load()


@kernel
def combine(work: Work, target: Rows, choices: Choices, results: Rows, width: Value) -> None:
    """A row's experts are summed by rank, so the order does not depend on the other rows."""
    first = work.item * choices.used
    for at in loop(width, LANES):
        total = variable(constant(f32, 0.0, LANES))
        for choice in loop(first + choices.used, start=first):
            total.store(fma((results[choices.chosen[choice]] + at).load(LANES), choices.weights[choice], total.load()))
        (target[work.item] + at).store(total.load())
