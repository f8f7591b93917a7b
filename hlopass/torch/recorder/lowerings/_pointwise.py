"""Ops on each element. Narrow floats are computed in float32, and rounded once."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy import special

from hlopass.torch.recorder.lowerings._table import (
    Result,
    cast,
    is_complex,
    is_float,
    is_number,
    lower_each,
    lowers,
    promoted,
    wide,
    widened,
)


def _computed(function: Callable[..., Any], out: Result, *operands: Any) -> Array:
    return function(*(cast(operand, wide(out.dtype)) for operand in operands))


def _exact(function: Callable[..., Any], out: Result, *operands: Any) -> Array:
    """Apply a function for which narrow operands give what float32 would, after rounding."""
    is_narrow = all(getattr(operand, "dtype", None) == out.dtype for operand in operands)
    return function(*operands) if is_narrow else _computed(function, out, *operands)


def _rounding(function: Callable[..., Any], out: Result, x: Array) -> Array:
    return function(x) if is_float(x.dtype) else x


def _shift(function: Callable[..., Any], out: Result, x: Any, count: Any) -> Array:
    return function(cast(x, out.dtype), cast(count, out.dtype))


def _sign(x: Array) -> Array:
    """Return the sign, which for NaN is zero in PyTorch."""
    if x.dtype == np.bool_ or is_complex(x.dtype):
        return x if x.dtype == np.bool_ else jnp.sign(x)
    return (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype)


def _digamma(x: Array) -> Array:
    return jnp.where(x == 0, jnp.copysign(jnp.inf, -x), lax.digamma(x))


_SAME_NAMES = """
    acos acosh asin asinh atan atan2 atanh copysign cos cosh exp exp2 expm1 fmax fmin gcd hypot lcm log log10
    log1p log2 logaddexp logaddexp2 logical_and logical_not logical_or logical_xor reciprocal sin sinh sqrt
    tan tanh
"""
lower_each({name: getattr(jnp, name) for name in _SAME_NAMES.split()}, _computed)
lower_each(
    {
        "digamma": _digamma,
        "erf": lax.erf,
        "erfc": lax.erfc,
        "erfinv": lax.erf_inv,
        "fmod": jnp.fmod,
        "i0": special.i0,
        "igamma": special.gammainc,
        "igammac": special.gammaincc,
        "lgamma": lax.lgamma,
        "remainder": jnp.remainder,
        "rsqrt": lax.rsqrt,
        "sigmoid": lax.logistic,
        "silu": lambda x: x * lax.logistic(x),
        "special_i0e": special.i0e,
        "special_i1": special.i1,
        "special_i1e": special.i1e,
        "special_log_ndtr": special.log_ndtr,
        "special_ndtri": special.ndtri,
    },
    _computed,
)
lower_each(
    {
        "bitwise_and": operator.and_,
        "bitwise_not": operator.invert,
        "bitwise_or": operator.or_,
        "bitwise_xor": operator.xor,
        "maximum": jnp.maximum,
        "minimum": jnp.minimum,
        "mul": operator.mul,
        "neg _neg_view": operator.neg,
        "nextafter": jnp.nextafter,
        "relu": lambda x: jnp.maximum(x, 0),
        "sign sgn": _sign,
        "_conj _conj_physical": jnp.conj,
    },
    _exact,
)
lower_each({"ceil": jnp.ceil, "floor": jnp.floor, "round.default": jnp.rint, "trunc": jnp.trunc}, _rounding)
lower_each(
    {"bitwise_left_shift __lshift__": jnp.left_shift, "bitwise_right_shift __rshift__": jnp.right_shift},
    _shift,
)
lower_each(
    {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    lambda compare, out, left, right: compare(*promoted(left, right)),
)
lower_each(
    {
        "abs": lambda out, x: jnp.abs(x),
        "angle": lambda out, x: (
            jnp.angle(x) if is_complex(x.dtype) else jnp.where(x != x, x, (x < 0) * math.pi)
        ),
        "complex": lambda out, *parts: lax.complex(*jnp.broadcast_arrays(*parts)),
        "frexp": lambda out, x: jnp.frexp(widened(x)),
        "isinf": lambda out, x: jnp.isinf(x),
        "isnan": lambda out, x: x != x,
        "signbit": lambda out, x: jnp.signbit(x),
        "_to_copy": lambda out, x, **_: x,
        "copy": lambda out, x, source, *_: source,
    }
)


def _with_factor(combine: Callable[..., Any], out: Result, left: Any, right: Any, alpha: Any = 1) -> Array:
    if is_number(alpha, 1):
        return _exact(combine, out, left, right)
    return _computed(lambda a, b, factor: combine(a, b * factor), out, left, right, alpha)


lower_each({"add": operator.add, "sub": operator.sub}, _with_factor)


def _adding(term: Callable[..., Any], out: Result, *operands: Any, value: Any = 1) -> Array:
    x, first, second, factor = (cast(operand, wide(out.dtype)) for operand in (*operands, value))
    return x + term(first if is_number(value, 1) else factor * first, second)


# An optimizer calls these three for each weight, and their decompositions have twice the ops.
lower_each({"addcdiv": operator.truediv, "addcmul": operator.mul}, _adding)


@lowers("lerp.Scalar")
def _interpolate(out: Result, start: Array, end: Array, weight: Any) -> Array:
    start, end = cast(start, wide(out.dtype)), cast(end, wide(out.dtype))
    from_start, from_end = start + weight * (end - start), end - (1 - weight) * (end - start)
    if isinstance(weight, Array):
        return jnp.where(abs(weight) < 0.5, from_start, from_end)
    return from_start if abs(weight) < 0.5 else from_end


@lowers("where")
def _where(out: Result, chosen: Array, *sides: Any) -> Array:
    operands = (cast(chosen, np.dtype(bool)), *(cast(side, out.dtype) for side in sides))
    return lax.select(*(jnp.broadcast_to(operand, out.shape) for operand in operands))


lowers("masked_fill")(lambda out, x, chosen, value: _where(out, chosen, value, x))


@lowers("div")
def _divide(out: Result, left: Any, right: Any, *, rounding_mode: str | None = None) -> Array:
    a, b = jnp.broadcast_arrays(cast(left, wide(out.dtype)), cast(right, wide(out.dtype)))
    if not jnp.issubdtype(out.dtype, jnp.inexact):
        return a // b if rounding_mode == "floor" else lax.div(a, b)
    if rounding_mode == "floor":
        return jnp.where((b == 0) | (a == 0), a / b, a // b)
    if rounding_mode is None:
        return a / b
    # XLA multiplies by the reciprocal of a constant, which would put 61 / 61 just below 1.
    return jnp.where(jnp.rint(a / b) * b == a, jnp.rint(a / b), jnp.trunc(a / b))


lowers("floor_divide")(functools.partial(_divide, rounding_mode="floor"))


@lowers("pow")
def _power(out: Result, base: Any, exponent: Any) -> Array:
    x, y = cast(base, wide(out.dtype)), cast(exponent, wide(out.dtype))
    if not isinstance(exponent, Array | complex) and out.dtype != np.bool_:
        if exponent in (0.5, -0.5):
            return lax.sqrt(x) if exponent > 0 else lax.rsqrt(x)
        if exponent in (-2, -1, 1, 2, 3):
            return x ** int(exponent)
    if jnp.issubdtype(out.dtype, jnp.signedinteger):
        return jnp.where(y < 0, jnp.where(jnp.abs(x) == 1, x ** (y & 1), 0), x**y)
    return x**y


@lowers("clamp")
def _clamp(out: Result, x: Array, low: Any = None, high: Any = None) -> Array:
    x = cast(x, out.dtype)
    x = x if low is None else jnp.maximum(x, cast(low, out.dtype))
    return x if high is None else jnp.minimum(x, cast(high, out.dtype))


@lowers("round.decimals")
def _round_to(out: Result, x: Array, *, decimals: int) -> Array:
    x, scale = widened(x), 10.0 ** abs(decimals)
    return jnp.rint(x * scale) / scale if decimals >= 0 else jnp.rint(x / scale) * scale


def _softplus(x: Array, beta: Any = 1, threshold: Any = 20) -> Array:
    return jnp.where(x * beta > threshold, x, jnp.log1p(jnp.exp(x * beta)) / beta)


def _elu(x: Array, alpha: Any = 1, scale: Any = 1, input_scale: Any = 1) -> Array:
    return scale * jnp.where(x > 0, x, alpha * jnp.expm1(x * input_scale))


# PyTorch's decompositions of these read their options, which then could not vary from call to call.
lower_each(
    {
        "celu": lambda x, alpha=1: _elu(x, alpha, 1, 1 / alpha),
        "elu": _elu,
        "hardshrink": lambda x, limit=0.5: jnp.where(jnp.abs(x) <= limit, 0, x),
        "hardtanh": lambda x, low=-1, high=1: jnp.minimum(jnp.maximum(x, low), high),
        "leaky_relu": lambda x, slope=0.01: jnp.where(x > 0, x, x * slope),
        "softplus": _softplus,
        "softshrink": lambda x, limit=0.5: jnp.where(jnp.abs(x) <= limit, 0, x - jnp.sign(x) * limit),
        "threshold": lambda x, limit, value: jnp.where(x <= limit, value, x),
    },
    _computed,
)
