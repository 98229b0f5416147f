"""The loop of a team's threads, in plain Numba. Only the compiler imports this.

A program is a list of phases, a phase is some strands side by side, and a strand is a chain of kernels with a number of
items. Whoever finishes a phase's last item deals the next phase out, a contiguous range to each thread, so that each
reads one stream of weights. A thread that runs out steals from the far end of another's range. Nobody waits for a
thread as such, only for items, so one that the system has put aside holds up nothing but the items in its hands.
"""

from collections.abc import Callable
from typing import Any

import numba
from numba.extending import intrinsic

from fireside_engine.backends.cpu import simd
from fireside_engine.backends.cpu.simd import Pointer, Value, i32, i64
from fireside_engine.backends.cpu.target import candidates
from fireside_engine.backends.cpu.team import (
    ACQUIRE,
    ASLEEP,
    CURSOR,
    DISMISS,
    FINISHED,
    INTERRUPTED,
    LOCK,
    MEMBER,
    MEMBERS,
    PROGRAM,
    QUIT,
    RELEASE,
    REMAINING,
    RUNNING,
    SCRATCH,
    STATE,
    STEP,
    STOP,
    THREADS,
)

SPINS = 16000  # before sleeping: about half a millisecond, enough to bridge the sampling between two steps
ITEM_BITS = 24  # a cursor is phase, next item, end
ITEM_MASK = 2**ITEM_BITS - 1

jit = numba.njit(nogil=True, error_model="numpy", _nrt=False, no_cpython_wrapper=True, no_cfunc_wrapper=True)


def staged(function: Callable[..., Value | None]) -> Any:
    """Make a function over the vector layer callable from Numba code. It takes and returns int64.

    The compiler's environment names its one candidate form.
    """

    def emit(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
        with simd.staging(candidates()[0], builder):
            result = function(*(Value(builder.extract_value(packed[0], at)) for at in range(len(signature.args[0]))))
        return result.raw if result is not None and result.element == i64 else i64(0)

    @intrinsic
    def typed(typing_context: Any, *kinds: Any) -> Any:
        return numba.int64(numba.types.StarArgTuple.from_types([numba.int64] * len(kinds))), emit

    return typed


def _at(function: Callable[..., Value | None]) -> Any:
    """The same for a function of one int64 in memory, which is given as an address and an index."""
    return staged(lambda start, index, *rest: function(Pointer(start.raw, i64) + index, *rest))


read, observe, publish = _at(Pointer.load), _at(simd.observe), _at(simd.publish)
add, swap, compare_and_swap = _at(simd.add_atomically), _at(simd.swap_atomically), _at(simd.compare_and_swap)
call, pause = staged(simd.call), staged(simd.pause)
acquire = staged(lambda function, lock: simd.call(function, lock, i32(1), returns=i32))


@jit
def fields(team: int, member: int) -> int:
    return team + 8 * (MEMBERS + MEMBER * member)


@jit
def run_items(program: int, phase: int, start: int, stop: int, scratch: int) -> int:
    """Run these items of a phase, and return how many it has. See Program for the tables."""
    first = 0
    for strand in range(read(program, 1 + 2 * phase), read(program, 2 + 2 * phase), 4):
        count = read(read(program, strand), 0) * read(program, strand + 1)
        for item in range(max(start - first, 0), min(stop - first, count)):
            for link in range(read(program, strand + 2), read(program, strand + 3), 2):
                call(read(program, link), program + 8 * read(program, link + 1), item, scratch)
        first += count
    return first


@jit
def wake(team: int, member: int) -> None:
    own = fields(team, member)
    if observe(own, ASLEEP) and swap(own, ASLEEP, 0):
        call(read(team, RELEASE), read(own, LOCK))


@jit
def advance(team: int, me: int, phase: int) -> None:
    """Deal out the next phase that is worth it, and run those before it here and now."""
    program, threads = read(team, PROGRAM), read(team, THREADS)
    while phase < read(program, 0) and not observe(team, STOP):
        count = run_items(program, phase, 0, 0, 0)
        if count > 1 and threads > 1:
            publish(team, REMAINING, count)
            for turn in range(1, threads + 1):
                member = (me + turn) % threads
                start, end = count * member // threads, count * (member + 1) // threads
                if start < end:  # a phase cannot end before its last range is out, but an empty one could come too late
                    swap(fields(team, member), CURSOR, (phase << ITEM_BITS | start) << ITEM_BITS | end)
            for member in range(threads):
                wake(team, member)
            return
        run_items(program, phase, 0, count, read(fields(team, me), SCRATCH))
        phase += 1
    swap(team, STATE, FINISHED if phase == read(program, 0) else INTERRUPTED)
    wake(team, 0)


@jit
def claim(team: int, me: int) -> tuple[int, int, int]:
    """A phase and a range of its items, which is empty if nothing is left. Ranges shrink, so all finish together."""
    threads = read(team, THREADS)
    for turn in range(threads):
        victim = fields(team, me + turn - (threads if me + turn >= threads else 0))
        while True:
            cursor = observe(victim, CURSOR)
            phase, start, end = cursor >> 2 * ITEM_BITS, cursor >> ITEM_BITS & ITEM_MASK, cursor & ITEM_MASK
            if start >= end:
                break
            if turn == 0:
                size = (end - start + 3) >> 2
                if compare_and_swap(victim, CURSOR, cursor, cursor + (size << ITEM_BITS)):
                    return phase, start, start + size
            else:
                size = (end - start + 2) // 3
                if compare_and_swap(victim, CURSOR, cursor, cursor - size):
                    return phase, end - size, end
    return 0, 0, 0


@jit
def is_free(team: int, me: int) -> bool:
    return bool(observe(team, STATE) != RUNNING if me == 0 else observe(team, QUIT) != 0)


@jit
def sleep(team: int, me: int) -> None:
    """Say so first and look again afterwards, so that no wake-up is lost."""
    swap(fields(team, me), ASLEEP, 1)
    needed = is_free(team, me)
    for member in range(read(team, THREADS)):
        cursor = observe(fields(team, member), CURSOR)
        needed |= cursor >> ITEM_BITS & ITEM_MASK < cursor & ITEM_MASK
    if not (needed and swap(fields(team, me), ASLEEP, 0)):
        acquire(read(team, ACQUIRE), read(fields(team, me), LOCK))


def serve(team: int, me: int) -> None:
    if me == DISMISS:
        swap(team, QUIT, 1)
        for member in range(read(team, THREADS)):
            wake(team, member)
        return
    if me == STEP:
        me = 0
        swap(team, STATE, RUNNING)
        advance(team, me, 0)
    current = done = spins = 0
    while True:
        phase, start, stop = claim(team, me)
        if start < stop:
            run_items(read(team, PROGRAM), phase, start, stop, read(fields(team, me), SCRATCH))
            current, done, spins = phase, done + stop - start, 0
        elif done:
            if add(team, REMAINING, -done) == done:
                advance(team, me, current + 1)
            done = 0
        elif is_free(team, me):
            return
        elif spins < SPINS:
            spins += 1
            pause()
        else:
            sleep(team, me)
            spins = 0
