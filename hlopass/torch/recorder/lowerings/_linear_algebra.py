"""Matmuls, factorizations and Fourier transforms."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from hlopass.compat.tracing import CPU_WIDENS_MATMULS
from hlopass.torch.recorder.lowerings._ragged_dot import ragged_dot
from hlopass.torch.recorder.lowerings._table import (
    Result,
    cast,
    is_number,
    lower_each,
    lowers,
    precision_for,
    wide,
)

# ATen numbers its ways to normalize a transform. Each divides by this power of the size.
_NORMALIZING_POWERS = (0, 0.5, 1)


def matmul(left: Array, right: Array, dtype: Any = None, *, summed: tuple[int, int] = (-1, -2)) -> Array:
    """Multiply matrices, or equal batches of them. `summed` has the dimension of each that is summed over."""
    batch, dims = tuple(range(left.ndim - 2)), tuple((dim % left.ndim,) for dim in summed)
    precision = precision_for(left)
    if dtype is not None and not CPU_WIDENS_MATMULS:  # Widening the operands changes no product.
        left, right = cast(left, dtype), cast(right, dtype)
    return lax.dot_general(left, right, (dims, (batch, batch)), precision, dtype)


@lowers("mm bmm _int_mm")
def _matmul(out: Result, left: Array, right: Array, _dtype: Any = None) -> Array:
    return matmul(left, right, out.dtype)


@lowers("addmm.default baddbmm.default")
def _add_matmul(out: Result, bias: Any, left: Any, right: Any, *, beta: Any = 1, alpha: Any = 1) -> Any:
    dtype = out.dtype if is_number(alpha, 1) and is_number(beta, 1) else wide(out.dtype)
    product = matmul(left, right, dtype)
    product = product if is_number(alpha, 1) else product * cast(alpha, dtype)
    if is_number(beta, 1):
        return product + cast(bias, dtype)
    # With a factor of zero the bias is not read, and may hold NaNs.
    return product + jnp.where(beta == 0, 0, cast(bias, dtype) * cast(beta, dtype))


@lowers("_grouped_mm transformers::grouped_mm_fallback")
def _grouped_matmul(
    out: Result, left: Any, right: Any, ends: Any = None, bias: Any = None, _dtype: Any = None
) -> Any:
    """Multiply by groups. `ends` cuts a matrix's rows if the other is a stack, or else what is summed."""
    if bias is not None:
        raise NotImplementedError("a bias")
    if left.ndim == right.ndim == 3:
        return matmul(left, right, out.dtype)
    if left.ndim == 3:
        return _grouped_matmul(out, right.T, left.mT, ends).T
    sizes = jnp.diff(ends, prepend=cast(0, ends.dtype))
    return ragged_dot(left, right, sizes, precision_for(left), out.dtype)


@lowers("transformers::grouped_mm_fallback_backward")
def _grouped_matmul_backward(out: Result, rows: Array, matrices: Array, ends: Array, gradient: Array) -> Any:
    """Return both gradients. `transformers` declares this op for the dtypes that PyTorch's own refuses."""
    return _grouped_matmul(out, gradient, matrices.mT, ends), _grouped_matmul(out, rows.T, gradient, ends)


def _adjoint(x: Array) -> Array:
    return x.mT.conj()


def _first_failure(factor: Array) -> Any:
    """Return LAPACK's status: the number of the first zero on a factor's diagonal, counted from 1, or 0."""
    is_zero = jnp.diagonal(factor, 0, -2, -1) == 0
    return jnp.where(is_zero.any(-1), is_zero.argmax(-1) + 1, 0) if factor.size else 0


@lowers("linalg_cholesky_ex")
def _cholesky(out: Result, x: Array, *, upper: bool = False, check_errors: bool = False) -> Any:
    lower = jnp.tril(lax.linalg.cholesky(_adjoint(x) if upper else x, symmetrize_input=False))
    return _adjoint(lower) if upper else lower, jnp.isnan(lower).any((-2, -1))


@lowers("linalg_solve_triangular")
def _solve_triangular(
    out: Result, x: Array, sides: Array, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Array:
    x, sides = (jnp.broadcast_to(array, out.shape[:-2] + array.shape[-2:]) for array in (x, sides))
    return lax.linalg.triangular_solve(x, sides, left_side=left, lower=not upper, unit_diagonal=unitriangular)


@lowers("cholesky_solve")
def _cholesky_solve(out: Result, sides: Array, factor: Array, upper: bool = False) -> Array:
    lower = _adjoint(factor) if upper else factor
    adjoint, halfway = _adjoint(lower), _solve_triangular(out, lower, sides, upper=False)
    return _solve_triangular(out, adjoint, halfway, upper=True)


@lowers("cholesky_inverse")
def _cholesky_inverse(out: Result, factor: Array, upper: bool = False) -> Array:
    return _cholesky_solve(out, jnp.eye(out.shape[-1], dtype=out.dtype), factor, upper)


@lowers("linalg_lu_factor_ex")
def _lu_factor(out: Result, x: Array, *, pivot: bool = True, check_errors: bool = False) -> Any:
    if not pivot:
        raise NotImplementedError("no pivoting")
    factors, pivots, _ = lax.linalg.lu(x)
    return factors, pivots + 1, _first_failure(factors)


@lowers("lu_unpack")
def _lu_unpack(out: Result, factors: Any, pivots: Any, has_data: bool = True, has_pivots: bool = True) -> Any:
    rows, rank = factors.shape[-2], min(factors.shape[-2:])
    order = lax.linalg.lu_pivots_to_permutation(pivots - 1, rows)
    lower = jnp.tril(factors[..., :rank], -1) + jnp.eye(rows, rank, dtype=factors.dtype)
    permutation = jnp.arange(rows)[:, None] == order[..., None, :]
    triangles = (lower, jnp.triu(factors[..., :rank, :])) if has_data else (0, 0)
    return permutation if has_pivots else 0, *triangles


@lowers("linalg_lu_solve")
def _lu_solve(
    out: Result, factors: Array, pivots: Array, sides: Array, *, left: bool = True, adjoint: bool = False
) -> Array:
    if not left:
        return _adjoint(_lu_solve(out, factors, pivots, _adjoint(sides), adjoint=not adjoint))

    def solve(factors: Array, pivots: Array, sides: Array) -> Array:
        return jax.scipy.linalg.lu_solve((factors, pivots - 1), sides, 2 * adjoint)

    return jnp.vectorize(solve, signature="(n,n),(n),(n,k)->(n,k)")(factors, pivots, sides)


@lowers("linalg_inv_ex")
def _invert(out: Result, x: Array, *, check_errors: bool = False) -> Any:
    factors, pivots, status = _lu_factor(out, x)
    return _lu_solve(out, factors, pivots, jnp.eye(x.shape[-1], dtype=x.dtype)), status


@lowers("linalg_qr")
def _qr(out: Result, x: Array, mode: str = "reduced") -> Any:
    q, r = jnp.linalg.qr(x, "complete" if mode == "complete" else "reduced")
    return 0 if mode == "r" else q, r


@lowers("_linalg_eigh")
def _eigh(out: Result, x: Array, triangle: str = "L", has_vectors: bool = True) -> Any:
    vectors, values = lax.linalg.eigh(x, lower=triangle.upper() == "L", symmetrize_input=False)
    return values, vectors if has_vectors else 0


@lowers("_linalg_svd")
def _svd(out: Result, x: Any, is_full: bool = False, has_vectors: bool = True, *, driver: Any = None) -> Any:
    return tuple(jnp.linalg.svd(x, is_full)) if has_vectors else (0, jnp.linalg.svdvals(x), 0)


lower_each(
    {
        "linalg_householder_product": lambda out, x, scales: lax.linalg.householder_product(x, scales),
        "linalg_matrix_exp": lambda out, x: jax.scipy.linalg.expm(cast(x, wide(x.dtype)), max_squarings=64),
    }
)


def _normalized(x: Array, shape: Sequence[int], dims: Sequence[int], normalization: int) -> Array:
    return x / math.prod(shape[dim] for dim in dims) ** _NORMALIZING_POWERS[normalization]


@lowers("_fft_c2c")
def _transform(out: Result, x: Array, dims: Sequence[int], normalization: int, is_forward: bool) -> Array:
    for dim in dims:
        x = jnp.fft.fft(x, axis=dim) if is_forward else jnp.fft.ifft(x, axis=dim, norm="forward")
    return _normalized(x, x.shape, dims, normalization)


@lowers("_fft_r2c")
def _transform_reals(out: Result, x: Any, dims: Sequence[int], normalization: int, is_one_sided: bool) -> Any:
    last = (jnp.fft.rfft if is_one_sided else jnp.fft.fft)(x, axis=dims[-1])
    return _normalized(_transform(out, last, dims[:-1], 0, True), x.shape, dims, normalization)


@lowers("_fft_c2r")
def _transform_to_reals(out: Result, x: Array, dims: Sequence[int], normalization: int, size: int) -> Array:
    reals = jnp.fft.irfft(_transform(out, x, dims[:-1], 0, False), size, dims[-1], norm="forward")
    return _normalized(reals, out.shape, dims, normalization)
