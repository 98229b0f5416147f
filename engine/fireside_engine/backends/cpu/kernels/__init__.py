"""The kernels, and how they are declared and called.

Every kernel is `kernel(arguments, item, scratch)` in machine code: it does one item of one op, such as one row or one
panel of a matrix, and `scratch` belongs to its thread. In Python it is a staged function. Its positional parameters
are read from the int64 `arguments` at run time; its keyword-only ones are constants, and each set of them is compiled
separately. Calling it only describes a call, for the plan.
"""

import inspect
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

from fireside_engine.backends.cpu.simd import Element, Pointer, Value, f32, i8, i32, i64

Real = Annotated[Value, f32]  # a plain Value is an int64
Floats = Annotated[Pointer, f32]
Integers = Annotated[Pointer, i64]
Bytes = Annotated[Pointer, i8]

LANES = 32  # rows are padded to a multiple of this, so a kernel may run on to the next one


class Work(NamedTuple):
    item: Value
    scratch: Pointer  # bytes


class Rows:
    """A float32 matrix. It takes two arguments: the address, and the floats from one row to the next."""

    def __init__(self, start: Pointer, stride: Value) -> None:
        self.start, self.stride = start, stride

    def __getitem__(self, row: Value) -> Pointer:
        return self.start + row * self.stride


class Stripes:
    """A place in packed weights, whose vectors have their low lanes in one stripe and their high lanes in the other.

    It takes two arguments, the addresses in both. `+` counts elements as if the stripes were one.
    """

    def __init__(self, low: Pointer, high: Pointer) -> None:
        self.halves = low, high

    def __add__(self, count: int | Value) -> "Stripes":
        return Stripes(*(half + count // 2 for half in self.halves))

    def view(self, element: Element) -> "Stripes":
        return Stripes(*(half.view(element) for half in self.halves))

    def load(self, lanes: int) -> Value:
        low, high = (half.load(lanes // 2) for half in self.halves)
        return low.pick(range(lanes), high)

    def store(self, value: Value) -> None:
        for half, part in zip(self.halves, value.split(value.lanes // 2), strict=True):
            half.store(part)

    def prefetch(self) -> None:
        for half in self.halves:
            half.prefetch()

    def element(self, index: int, lanes: int) -> Value:
        """One lane of the vector here."""
        return self.halves[index // (lanes // 2)][index % (lanes // 2)]


@dataclass(frozen=True)
class Kernel:
    """A piece of machine code: the name of a function under the cpu package, and its constants."""

    name: str
    constants: tuple[tuple[str, Any], ...] = ()

    def __str__(self) -> str:
        return "-".join([self.name.removeprefix("kernels."), *(str(value) for _, value in self.constants)])


@dataclass(frozen=True)
class Call:
    kernel: Kernel
    arguments: tuple[Any, ...]


class Declared:
    """The decorator for kernels. A `helper` is not called by the plan but by other kernels, with its own signature."""

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function
        self.name = f"{function.__module__.partition('.cpu.')[2]}.{function.__name__}"
        parameters = inspect.signature(function).parameters.values()
        self.kinds = [each.annotation for each in parameters if each.kind != each.KEYWORD_ONLY]

    @property
    def is_helper(self) -> bool:
        return self.kinds[0] is not Work

    def kernel(self, **constants: Any) -> Kernel:
        return Kernel(self.name, tuple(constants.items()))

    def __call__(self, *arguments: Any, **constants: Any) -> Call:
        assert len(arguments) == len(self.kinds) - 1, f"{self.name} takes {len(self.kinds) - 1} arguments"
        return Call(self.kernel(**constants), arguments)

    def stage(self, words: list[Value], constants: dict[str, Any]) -> None:
        """Emit the body. `words` are the machine code's own parameters, all as int64."""
        if self.is_helper:
            given = iter(words)
            self.function(*(_take(kind, given) for kind in self.kinds), **constants)
            return
        arguments = Pointer(words[0].raw, i64)
        stream = (arguments[index] for index in itertools.count())
        work = Work(words[1], Pointer(words[2].raw, i8))
        self.function(work, *(_take(kind, stream) for kind in self.kinds[1:]), **constants)


def _take(kind: Any, words: Iterator[Value]) -> Any:
    if kind is Value:
        return next(words)
    if kind is Real:
        return next(words).to(i32).view(f32)
    if kind is Rows:
        return Rows(Pointer(next(words).raw, f32), next(words))
    if kind is Stripes:
        return Stripes(Pointer(next(words).raw, i8), Pointer(next(words).raw, i8))
    if hasattr(kind, "_fields"):  # a named tuple of any of these
        return kind(*(_take(field, words) for field in kind.__annotations__.values()))
    return Pointer(next(words).raw, kind.__metadata__[0])


kernel = Declared
