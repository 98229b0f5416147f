"""Recurrent layers. An item is some columns of one span, and goes through its tokens in order."""

from typing import NamedTuple

from fireside_engine.backends.cpu.kernels import Floats, Integers, Rows, Work, kernel
from fireside_engine.backends.cpu.kernels.batch import FRESH, SLOT, SPAN, SPAN_COUNT, SPAN_FIRST
from fireside_engine.backends.cpu.simd import Pointer, Value, constant, f32, fma, loop, pin, variable, when

COLUMNS = 32


class Slots(NamedTuple):
    start: Floats  # of this layer's state in slot 0
    slot_size: Value
    spans: Integers
    items: Value  # for each span

    def open(self, item: Value, depth: int | Value) -> tuple[Pointer, Value, Value, Value]:
        """The item's state [depth, COLUMNS], its first column, and the start and end of its rows."""
        span, column = self.spans + item // self.items * SPAN, item % self.items * COLUMNS
        state = self.start + span[SLOT] * self.slot_size + column * depth
        with when(span[FRESH] > 0):
            for at in loop(depth):
                (state + at * COLUMNS).store(constant(f32, 0.0, COLUMNS))
        return state, column, span[SPAN_FIRST], span[SPAN_FIRST] + span[SPAN_COUNT]


@kernel
def convolve(work: Work, target: Rows, source: Rows, slots: Slots, weights: Floats, *, taps: int) -> None:
    """`weights` is [tap, width]."""
    state, column, start, end = slots.open(work.item, taps - 1)
    past = [variable((state + tap * COLUMNS).load(COLUMNS)) for tap in range(taps - 1)]
    for row in loop(end, start=start):
        window = [each.load() for each in past] + [(source[row] + column).load(COLUMNS)]
        total = constant(f32, 0.0, COLUMNS)
        for tap, values in enumerate(window):
            total = fma(values, (weights + slots.items * (tap * COLUMNS) + column).load(COLUMNS), total)
        (target[row] + column).store(total)
        for each, values in zip(past, window[1:], strict=True):
            each.store(values)
    for tap, each in enumerate(past):
        (state + tap * COLUMNS).store(each.load())


@kernel
def delta_scan(
    work: Work,
    target: Rows,
    queries: Rows,
    keys: Rows,
    values: Rows,
    decay: Rows,
    strength: Rows,
    slots: Slots,
    head: Value,
    key_heads: Value,
) -> None:
    """The columns of a head's state never meet, so 32 of them stay in the L1 cache for the whole span."""
    state, column, start, end = slots.open(work.item, head)
    value_head = column // head
    for row in loop(end, start=start):
        query, key = (rows[row] + value_head % key_heads * head for rows in (queries, keys))
        kept = decay[row][value_head]
        known = [variable(constant(f32, 0.0, COLUMNS)) for _ in range(2)]  # two chains of sums hide their latency
        for at in loop(head, 2):
            (state + (at + head) * COLUMNS).prefetch()
            (state + (at + head) * COLUMNS + 32).prefetch()
            for odd, total in enumerate(known):
                total.store(pin(fma((state + (at + odd) * COLUMNS).load(COLUMNS), key[at + odd], total.load())))
        news = (values[row] + column).load(COLUMNS) - (known[0].load() + known[1].load()) * kept
        news *= strength[row][value_head]
        result = variable(constant(f32, 0.0, COLUMNS))
        for at in loop(head):
            cell = state + at * COLUMNS
            updated = fma(news, key[at], cell.load(COLUMNS) * kept)
            cell.store(updated)
            result.store(pin(fma(updated, query[at], result.load())))
        (target[row] + column).store(result.load())
