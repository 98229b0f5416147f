"""Kernels whose item is one row. The plan chains them, so a row goes through all of them while it is in the cache."""

from fireside_engine.backends.cpu import functions
from fireside_engine.backends.cpu.kernels import LANES, Floats, Integers, Real, Rows, Work, kernel
from fireside_engine.backends.cpu.kernels.batch import POSITION, ROW, SOURCE, VARIANT
from fireside_engine.backends.cpu.simd import Pointer, Value, constant, f32, fma, loop, sqrt, variable


@kernel
def pick(work: Work, target: Rows, source: Rows, rows: Integers, width: Value) -> None:
    """From all rows of the batch to those whose logits are wanted."""
    row = source[rows[work.item * ROW + SOURCE]]
    for at in loop(width, LANES):
        (target[work.item] + at).store((row + at).load(LANES))


@kernel
def add(work: Work, target: Rows, left: Rows, right: Rows, width: Value) -> None:
    for at in loop(width, LANES):
        (target[work.item] + at).store((left[work.item] + at).load(LANES) + (right[work.item] + at).load(LANES))


@kernel
def activate(
    work: Work, target: Rows, x: Rows, up: Rows, width: Value, limit: Real, *, kind: str, gated: bool, single: bool
) -> None:
    """If `single`, x has one column, which stands for all."""
    for at in loop(width, 16):
        values = x[work.item].load().splat(16) if single else (x[work.item] + at).load(16)
        factors = (up[work.item] + at).load(16) if gated else None
        (target[work.item] + at).store(functions.activate(kind, values, factors, limit))


@kernel
def norm(
    work: Work,
    target: Rows,
    source: Rows,
    gain: Floats,
    bias: Floats,
    width: Value,
    group: Value,
    epsilon: Real,
    *,
    lanes: int,
    centred: bool,
) -> None:
    """`lanes` divides the group."""

    def mean(start: Pointer, centre: Value | None, squared: bool) -> Value:
        total = variable(constant(f32, 0.0, lanes))
        for at in loop(group, lanes):
            part = (start + at).load(lanes) if centre is None else (start + at).load(lanes) - centre
            total.store(fma(part, part, total.load()) if squared else part + total.load())
        return total.load().fold() / group.to(f32)

    for first in loop(width, group):
        x = source[work.item] + first
        centre = mean(x, None, squared=False) if centred else None
        spread = mean(x, centre, squared=True) + epsilon
        factor = 1.0 / sqrt(spread) + spread * 0.0  # an overflow must show as NaN, and not as a row of zeros
        for at in loop(group, lanes):
            part = (x + at).load(lanes) if centre is None else (x + at).load(lanes) - centre
            (target[work.item] + first + at).store(fma(part * factor, (gain + at).load(lanes), (bias + at).load(lanes)))


@kernel
def rotate(
    work: Work,
    target: Rows,
    source: Rows,
    rows: Integers,
    turns: Floats,
    context: Value,
    width: Value,
    *,
    head: int,
    pairs: int,
    adjacent: bool,
) -> None:
    """`turns` is [variant, position, cosines and sines, pair]."""
    row = rows + work.item * ROW
    turn = turns + (row[VARIANT] * context + row[POSITION]) * (2 * pairs)
    for first in loop(width, head):
        x, turned = source[work.item] + first, target[work.item] + first
        for at in range(0, pairs, 8):
            count = min(8, pairs - at)
            cos, sin = (turn + at).load(count), (turn + pairs + at).load(count)
            if adjacent:
                both = (x + 2 * at).load(2 * count)
                one, other = both.pick(range(0, 2 * count, 2)), both.pick(range(1, 2 * count, 2))
            else:
                one, other = (x + at).load(count), (x + pairs + at).load(count)
            one, other = one * cos - other * sin, other * cos + one * sin
            if adjacent:
                (turned + 2 * at).store(one.pick((lane // 2 + lane % 2 * count for lane in range(2 * count)), other))
            else:
                (turned + at).store(one)
                (turned + pairs + at).store(other)
        if head > 2 * pairs:
            (turned + 2 * pairs).store((x + 2 * pairs).load(head - 2 * pairs))
