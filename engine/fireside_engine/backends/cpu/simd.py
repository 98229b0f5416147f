"""The vector layer: the only code that knows LLVM or an instruction set.

Code written over it is staged: it runs once, while Numba compiles, and each operation on a Value or Pointer emits an
instruction. So `for i in range(4)` unrolls, `if` chooses what to emit, and lists and generators cost nothing; only
`loop` and `when` exist at run time. A vector may be wider than a register, and LLVM splits it. Floats are never
reordered, which is what makes results independent of batch size and threads.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

from llvmlite import ir

from fireside_engine.backends.cpu.target import Target

i1, i8, i16, i32, i64 = (ir.IntType(size) for size in (1, 8, 16, 32, 64))
f32, void = ir.FloatType(), ir.VoidType()
Element = Any  # one of the types above

_staging: ContextVar[tuple[ir.IRBuilder, Target]] = ContextVar("staging")


@contextmanager
def staging(form: Target, builder: ir.IRBuilder | None = None) -> Iterator[None]:
    """Without a builder, the code that is being emitted goes on in another form."""
    token = _staging.set((builder or _builder(), form))
    try:
        yield
    finally:
        _staging.reset(token)


def _builder() -> ir.IRBuilder:
    return _staging.get()[0]


def target() -> Target:
    return _staging.get()[1]


def _bits(element: Element) -> int:
    return 32 if element == f32 else int(element.width)


def _operator(on_integers: str, on_floats: str = "", swapped: bool = False) -> Callable[["Value", Any], "Value"]:
    def method(self: "Value", other: Any) -> "Value":
        left, right = self.pair(other)[:: -1 if swapped else 1]
        return Value(getattr(_builder(), on_floats if self.element == f32 else on_integers)(left.raw, right.raw))

    return method


def _comparison(sign: str) -> Callable[["Value", Any], "Value"]:
    def method(self: "Value", other: Any) -> "Value":
        left, right = self.pair(other)
        compare = _builder().fcmp_ordered if self.element == f32 else _builder().icmp_signed
        return Value(compare(sign, left.raw, right.raw))

    return method


class Value:
    """A scalar or a vector. Integers are signed and wrap around; `//` and `%` are for those that are not negative."""

    def __init__(self, raw: ir.Value) -> None:
        self.raw = raw
        self.lanes: int = getattr(raw.type, "count", 0)
        self.element = raw.type.element if self.lanes else raw.type

    @property
    def bits(self) -> int:
        return self.lanes * _bits(self.element)

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", swapped=True)
    __truediv__, __rtruediv__ = _operator("", "fdiv"), _operator("", "fdiv", swapped=True)
    __floordiv__, __mod__ = _operator("udiv"), _operator("urem")
    __and__, __or__, __xor__ = _operator("and_"), _operator("or_"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("ashr")
    __lt__, __le__, __gt__, __ge__ = _comparison("<"), _comparison("<="), _comparison(">"), _comparison(">=")
    equals, differs = _comparison("=="), _comparison("!=")

    def __bool__(self) -> bool:
        raise TypeError("a staged value is not known until run time: use `when` or `select`")

    def pair(self, other: Any) -> tuple["Value", "Value"]:
        """Both in one shape: a Python number or a scalar is repeated for each lane."""
        other = other if isinstance(other, Value) else constant(self.element, other, self.lanes)
        lanes = self.lanes or other.lanes
        return self.splat(lanes), other.splat(lanes)

    def splat(self, lanes: int) -> "Value":
        if self.lanes or not lanes:
            return self
        return Value(_builder().insert_element(ir.VectorType(self.element, 1)(None), self.raw, i32(0))).pick(
            [0] * lanes
        )

    def pick(self, lanes: Iterable[int], second: "Value | None" = None) -> "Value":
        """The given lanes, counted through this vector and then through `second`."""
        other = self if second is None else second
        return Value(_builder().shuffle_vector(self.raw, other.raw, _constant_vector(i32, tuple(lanes))))

    def lane(self, index: "int | Value") -> "Value":
        return Value(_builder().extract_element(self.raw, _raw(index)))

    def split(self, lanes: int) -> list["Value"]:
        return [self.pick(range(start, start + lanes)) for start in range(0, self.lanes, lanes)]

    def view(self, element: Element) -> "Value":
        """The same bits as another type."""
        lanes = self.bits // _bits(element)
        return Value(_builder().bitcast(self.raw, ir.VectorType(element, lanes) if lanes else element))

    def to(self, element: Element, signed: bool = True) -> "Value":
        """The same numbers in another type. Only integers can be converted; see `nearest`."""
        widen = "sext" if signed else "zext"
        cast = "sitofp" if element == f32 else widen if _bits(element) > _bits(self.element) else "trunc"
        return Value(getattr(_builder(), cast)(self.raw, ir.VectorType(element, self.lanes) if self.lanes else element))

    def fold(self, combine: Callable[["Value", "Value"], "Value"] = __add__, lanes: int = 0) -> "Value":
        """Combine the two halves until `lanes` are left, or a scalar: a reduction with one fixed order."""
        if self.lanes == max(lanes, 1):
            return self if lanes else self.lane(0)
        return combine(*self.split(self.lanes // 2)).fold(combine, lanes)


class Pointer:
    """An address and an element type. `+` and `[]` count elements."""

    def __init__(self, raw: ir.Value, element: Element) -> None:
        cast = _builder().inttoptr if raw.type == i64 else _builder().bitcast
        self.raw, self.element = cast(raw, element.as_pointer()), element

    def __add__(self, count: "int | Value") -> "Pointer":
        return Pointer(_builder().gep(self.raw, [_raw(count)]), self.element)

    def __getitem__(self, index: "int | Value") -> Value:
        return (self + index).load()

    def __setitem__(self, index: "int | Value", value: Value) -> None:
        (self + index).store(value)

    @property
    def address(self) -> Value:
        return Value(_builder().ptrtoint(self.raw, i64))

    def view(self, element: Element) -> "Pointer":
        return Pointer(self.raw, element)

    def load(self, lanes: int = 0) -> Value:
        kind = ir.VectorType(self.element, lanes) if lanes else self.element
        return Value(_builder().load(self.view(kind).raw, align=1))

    def store(self, value: Value) -> None:
        _builder().store(value.raw, self.view(value.raw.type).raw, align=1)

    def prefetch(self) -> None:
        _call("llvm.prefetch.p0", void, self.view(i8), i32(0), i32(3), i32(1))


def _raw(value: Any) -> ir.Value:
    return i64(value) if isinstance(value, int) else getattr(value, "raw", value)


def _call(name: str, returns: Any, *arguments: Any) -> Value:
    raw, module = [_raw(argument) for argument in arguments], _builder().module
    kind = ir.FunctionType(returns, [argument.type for argument in raw])
    return Value(_builder().call(module.globals.get(name) or ir.Function(module, kind, name), raw))


@cache
def _constant_vector(element: Element, numbers: tuple[float, ...]) -> ir.Constant:
    """Making and printing these would otherwise be half of the time to compile."""
    return ir.VectorType(element, len(numbers))(list(numbers))


def constant(element: Element, number: float | Sequence[int] = 0, lanes: int = 0) -> Value:
    if isinstance(number, Sequence):
        return Value(_constant_vector(element, tuple(number)))
    return Value(_constant_vector(element, (number,) * lanes) if lanes else element(number))


def from_lanes(scalars: Sequence[Value]) -> Value:
    vector = ir.VectorType(scalars[0].element, len(scalars))(None)
    for index, scalar in enumerate(scalars):
        vector = _builder().insert_element(vector, scalar.raw, i32(index))
    return Value(vector)


def table(numbers: Sequence[int], name: str) -> Pointer:
    """Constant int32 data that is compiled into the kernel."""
    module, kind = _builder().module, ir.ArrayType(i32, len(numbers))
    if name not in module.globals:
        data = ir.GlobalVariable(module, kind, name)
        data.initializer, data.global_constant, data.linkage = kind(list(numbers)), True, "internal"
    return Pointer(module.globals[name], i32)


# Control flow at run time


def loop(stop: int | Value, step: int | Value = 1, start: int | Value = 0) -> Iterator[Value]:
    """`for index in loop(n)` emits its body once."""
    builder = _builder()
    before, test, body, after = builder.block, *(builder.append_basic_block() for _ in range(3))
    builder.branch(test)
    builder.position_at_end(test)
    index = builder.phi(i64)
    index.add_incoming(_raw(start), before)
    builder.cbranch(builder.icmp_signed("<", index, _raw(stop)), body, after)
    builder.position_at_end(body)
    yield Value(index)
    index.add_incoming(builder.add(index, _raw(step), flags=["nsw"]), builder.block)
    builder.branch(test)
    builder.position_at_end(after)


def when(condition: Value) -> Any:
    """`with when(a < b): ...`"""
    return _builder().if_then(condition.raw)


def either(condition: Value) -> Any:
    """`with either(a < b) as (then, otherwise):` and under it `with then: ...` and `with otherwise: ...`"""
    return _builder().if_else(condition.raw)


def variable(value: Value) -> Pointer:
    """A slot that carries a value through a `loop`. LLVM turns it into registers."""
    builder = _builder()
    with builder.goto_block(builder.function.entry_basic_block):
        builder.position_at_start(builder.function.entry_basic_block)
        slot = builder.alloca(value.raw.type)
    builder.store(value.raw, slot)
    return Pointer(slot, value.raw.type)


def call(address: Value, *arguments: Any, returns: Element = void) -> Value:
    """Call compiled code by its address, so that a large kernel is optimised once and not again in every caller."""
    raw = [_raw(argument) for argument in arguments]
    kind = ir.FunctionType(returns, [argument.type for argument in raw])
    return Value(_builder().call(_builder().inttoptr(address.raw, kind.as_pointer()), raw))


def select(condition: Value, then: Value, otherwise: Any) -> Value:
    then, otherwise = then.pair(otherwise)
    return Value(_builder().select(condition.raw, then.raw, otherwise.raw))


def maximum(left: Value, right: Any) -> Value:
    """A NaN on the left comes through, here and in `minimum`."""
    left, right = left.pair(right)
    return select(right > left, right, left)


def minimum(left: Value, right: Any) -> Value:
    left, right = left.pair(right)
    return select(right < left, right, left)


# Threads


def add_atomically(counter: Pointer, amount: Value) -> Value:
    """Returns what the counter held before."""
    return Value(_builder().atomic_rmw("add", counter.raw, amount.raw, "seq_cst"))


def swap_atomically(cell: Pointer, value: Value) -> Value:
    return Value(_builder().atomic_rmw("xchg", cell.raw, value.raw, "seq_cst"))


def compare_and_swap(cell: Pointer, expected: Value, value: Value) -> Value:
    outcome = _builder().cmpxchg(cell.raw, expected.raw, value.raw, "seq_cst", "seq_cst")
    return Value(_builder().extract_value(outcome, 1)).to(i64, signed=False)


def observe(cell: Pointer) -> Value:
    return Value(_builder().load_atomic(cell.raw, "seq_cst", 8))


def publish(cell: Pointer, value: Value) -> None:
    _builder().store_atomic(value.raw, cell.raw, "release", 8)


def pause() -> None:
    if target().x86:
        _call("llvm.x86.sse2.pause", void)
    elif target().triple.startswith(("aarch64", "arm64")):
        _call("llvm.aarch64.isb", void, i32(15))


# Instructions: a form for each instruction set, and a portable one with the same meaning


def _by_register(operation: Callable[..., Value], *vectors: Value) -> Value:
    """Apply an instruction to each register of wider vectors."""
    if vectors[0].bits <= target().register:
        return operation(*vectors)
    halves = zip(*(vector.split(vector.lanes // 2) for vector in vectors), strict=True)
    low, high = (_by_register(operation, *half) for half in halves)
    return low.pick(range(2 * low.lanes), high)


def _instruction(names: dict[int, str], element: Element, *vectors: Value) -> Value:
    """LLVM's intrinsic for the width of the register, which gives lanes of `element`."""

    def emit(*parts: Value) -> Value:
        return _call(f"llvm.{names[parts[0].bits]}", ir.VectorType(element, parts[0].bits // _bits(element)), *parts)

    return _by_register(emit, *vectors)


def _empty_asm(returns: Any, constraints: str, *raw: ir.Value) -> Value:
    kind = ir.FunctionType(returns, [each.type for each in raw])
    return Value(_builder().asm(kind, "", constraints, raw, side_effect=True))


def pin(value: Value) -> Value:
    """Fix a value in registers, here and now. Otherwise LLVM regroups chains of adds or hoists loads, and spills."""
    if not target().register:
        return value
    constraints = {128: "=w,0", 256: "=x,0", 512: "=v,0"}[target().register]
    return _by_register(lambda part: _empty_asm(part.raw.type, constraints, part.raw), value)


def fence() -> None:
    """What was stored is really loaded again after this, and not kept in registers."""
    _empty_asm(void, "~{memory}")


def _sum_pairs(values: Value) -> Value:
    return values.pick(range(0, values.lanes, 2)) + values.pick(range(1, values.lanes, 2))


def dot_bytes(weights: Value, signed: Value, total: Value | None = None) -> Value:
    """Multiply bytes, and add neighbouring products to `total`, in the way that Target.dot names.

    Two products must not overflow int16 where they are summed in pairs.
    """
    weights, signed, form = weights.view(i8), signed.view(i8), target()
    if form.register and form.dot != "pairs":
        start = constant(i32, 0, weights.lanes // 4) if total is None else total.view(i32)
        if not form.x86:
            return _instruction({128: "aarch64.neon.sdot.v4i32.v16i8"}, i32, start, weights, signed)
        names = {size: f"x86.avx512.vpdpbusd.{size}" for size in (256, 512)}
        return _instruction(names, i32, start, weights.view(i32), signed.view(i32))
    if form.register:
        sums = _instruction({256: "x86.avx2.pmadd.ub.sw"}, i16, weights, signed)
    else:
        products = weights.to(i16, signed=form.dot == "signed fours") * signed.to(i16)
        sums = _sum_pairs(products) if form.dot == "pairs" else _sum_pairs(_sum_pairs(products.to(i32)))
    return sums if total is None else sums + total.view(sums.element)


def dot_shorts(left: Value, right: Value, total: Value | None = None) -> Value:
    """int32 lane i = total[i] + left[2i] * right[2i] + left[2i + 1] * right[2i + 1]."""
    left, right = left.view(i16), right.view(i16)
    if target().register and target().x86:
        sums = _instruction({256: "x86.avx2.pmadd.wd", 512: "x86.avx512.pmaddw.d.512"}, i32, left, right)
    else:
        sums = _sum_pairs(left.to(i32) * right.to(i32))
    return sums if total is None else sums + total


def look_up(entries: Sequence[int], codes: Value) -> Value:
    """Replace every byte, which is below 16, by its entry."""
    indices = codes.view(i8)
    if target().register:
        names = {128: "aarch64.neon.tbl1.v16i8", 256: "x86.avx2.pshuf.b", 512: "x86.avx512.pshuf.b.512"}
        return _instruction(names, i8, constant(i8, [*entries] * (indices.lanes // 16)), indices).view(codes.element)
    found = constant(i8, entries[0], indices.lanes)
    for index in range(1, 16):
        found = select(indices.equals(index), constant(i8, entries[index], indices.lanes), found)
    return found.view(codes.element)


def look_up_shorts(entries: Pointer, count: int, indices: Value) -> Value:
    """Replace each of 32 int16, modulo `count`, by its entry. Only wide registers make this quick."""
    entries = entries.view(i16)
    if not target().wide:
        return from_lanes([entries[(indices.lane(lane) & count - 1).to(i64)] for lane in range(indices.lanes)])
    names = {512: "x86.avx512.vpermi2var.hi.512"}

    def among(first: int, size: int) -> Value:
        if size == 64:
            return _instruction(names, i16, (entries + first).load(32), indices, (entries + first + 32).load(32))
        return select((indices & size // 2).equals(0), among(first, size // 2), among(first + size // 2, size // 2))

    return among(0, count)


def _has_float_extensions() -> bool:
    """Fused multiply-add and float16 are missing only on old x86."""
    return bool(target().register) or not target().x86


def _on_floats(name: str, first: Value, *rest: Any) -> Value:
    shape = f"v{first.lanes}" if first.lanes else ""
    return _call(f"llvm.{name}.{shape}f32", first.raw.type, first, *(first.pair(each)[1] for each in rest))


absolute, sqrt = partial(_on_floats, "fabs"), partial(_on_floats, "sqrt")


def fma(left: Value, right: Any, added: Any = None) -> Value:
    """left * right + added, for integers too."""
    if added is None:
        return left * right
    fused = left.element == f32 and _has_float_extensions()
    return _on_floats("fma", left, right, added) if fused else left * right + added


def from_half(halves: Value) -> Value:
    """float16, held as int16, to float32."""
    if _has_float_extensions():
        narrow = _builder().bitcast(halves.raw, ir.VectorType(ir.HalfType(), halves.lanes))
        return Value(_builder().fpext(narrow, ir.VectorType(f32, halves.lanes)))
    wide = halves.to(i32)
    size = (wide & 0x7FFF) << 13
    finite = (size.view(f32) * 2.0**112).view(i32)
    return (select(size < 0x7C00 << 13, finite, size | 0x7F800000) | wide & -(2**31)).view(f32)


def to_half(floats: Value) -> Value:
    """float32 to the nearest float16, held as int16."""
    if _has_float_extensions():
        narrow = _builder().fptrunc(floats.raw, ir.VectorType(ir.HalfType(), floats.lanes))
        return Value(_builder().bitcast(narrow, ir.VectorType(i16, floats.lanes)))
    size = absolute(floats).view(i32)
    tiny = (size.view(f32) + 0.5).view(i32) - 0x3F000000  # the addition rounds to float16's smallest steps
    normal = (size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13
    beyond = select(size > 0x7F800000, constant(i32, 0x7E00, size.lanes), 0x7C00)
    magnitude = select(size < 113 << 23, tiny, select(size < 143 << 23, normal, beyond))
    return (magnitude | floats.view(i32) >> 16 & 0x8000).to(i16)
