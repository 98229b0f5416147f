"""Float functions over the vector layer, good to about one part in ten million. Each lets a NaN through."""

from collections.abc import Sequence
from math import factorial

from fireside_engine.backends.cpu.simd import Value, absolute, f32, fma, i32, maximum, minimum

_ROUNDER = 1.5 * 2**23  # added to a small float, it leaves the nearest whole number in the low bits


def nearest(x: Value) -> Value:
    """The nearest int32, for |x| below 2 ** 22."""
    return (x + _ROUNDER).view(i32) - 0x4B400000


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.pair(coefficients[-1])[1]
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def exp(x: Value) -> Value:
    """e^x = 2^n e^r, with |r| at most ln(2) / 2. The clamp keeps 2^n, and its products, normal numbers."""
    x = minimum(maximum(x, -60.0), 80.0)
    shifted = fma(x, 1.4426950408889634, _ROUNDER + 127)
    rest = fma(shifted - (_ROUNDER + 127), -0.6931471805599453, x)
    return _polynomial(rest, [1 / factorial(power) for power in range(7)]) * (shifted.view(i32) << 23).view(f32)


def swish(x: Value, argument: Value) -> Value:
    """x * sigmoid(argument)"""
    return x / (exp(0.0 - argument) + 1.0)


def soft_cap(x: Value, limit: Value) -> Value:
    """limit * tanh(x / limit)"""
    return limit - (limit * 2.0) / (exp(x * (2.0 / limit)) + 1.0)


def softplus(x: Value) -> Value:
    """max(x, 0) + ln(1 + u) with u = e^-|x|, and ln(1 + u) = 2 atanh(u / (2 + u))."""
    small = exp(0.0 - absolute(x))
    ratio = small / (small + 2.0)
    return fma(ratio, _polynomial(ratio * ratio, [2 / odd for odd in range(1, 16, 2)]), maximum(x, 0.0))


def activate(kind: str, x: Value, up: Value | None, limit: Value | None = None) -> Value:
    """See ops.Activate."""
    match kind:
        case "silu":
            x = swish(x, x)
        case "gelu":
            x = swish(x, x * fma(x * x, 2 * 0.7978845608028654 * 0.044715, 2 * 0.7978845608028654))
        case "sigmoid":
            x = swish(x.pair(1.0)[1], x)
        case "softplus":
            x = softplus(x)
        case "exp":
            x = exp(x)
        case "soft_cap" if limit is not None:
            x = soft_cap(x, limit)
        case "clamped_swiglu" if up is not None:
            x = minimum(x, 7.0)
            x, up = swish(x, x * 1.702), minimum(maximum(up, -7.0), 7.0) + 1.0
        case _:
            assert kind == "identity", kind
    return x if up is None else x * up
