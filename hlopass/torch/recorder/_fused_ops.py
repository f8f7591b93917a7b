"""Keeps attention and cross entropy whole, each with a backward pass that reads its forward one's results.

Autograd still sees PyTorch's own ops, so gradients of any order and `torch.func` work as they do eagerly.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hlopass.torch.recorder._graph import GraphNode, Verbatim
from hlopass.torch.recorder._traced_tensor import arguments_of, owning
from hlopass.torch.state import Type

_NO_REDUCTION, _MEAN = 0, 1
# With fewer queries or keys, as in decoding, plain ops are faster.
_FEWEST_FOR_A_KERNEL = 128
_LIBRARY = torch.library.Library("hlopass", "FRAGMENT")


def _declared(signature: str) -> Callable[[Callable[..., Any]], Any]:
    """Declare an op that has only a lowering. The decorated function gives the types of its results."""

    def declare(function: Callable[..., Any]) -> Any:
        name = function.__name__.lstrip("_")
        _LIBRARY.define(name + signature)
        torch.library.register_fake(f"hlopass::{name}", function, lib=_LIBRARY)
        return getattr(torch.ops.hlopass, name).default

    return declare


def _wide(tensor: Tensor, shape: Any) -> Tensor:
    return tensor.new_empty(shape, dtype=torch.promote_types(tensor.dtype, torch.float32))


@_declared(
    "(Tensor q, Tensor k, Tensor v, Tensor? bias, bool is_causal, float scale) -> (Tensor, Tensor, Tensor)"
)
def _attend(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Any:
    return torch.empty_like(q), _wide(q, q.shape[:-1]), _wide(q, (*q.shape[:-1], k.shape[-2]))


@_declared(
    "(Tensor q, Tensor k, Tensor v, Tensor weights, Tensor gradient, float scale) -> (Tensor, Tensor, Tensor)"
)
def _attend_backward(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Any:
    return tuple(map(torch.empty_like, (q, k, v)))


@_declared("(Tensor q, Tensor k, Tensor v, bool is_causal, float scale) -> (Tensor, Tensor)")
def _attend_unmasked(q: Tensor, *_: Any) -> Any:
    return torch.empty_like(q), _wide(q, q.shape[:-1])


@_declared(
    "(Tensor q, Tensor k, Tensor v, Tensor output, Tensor logsumexp, Tensor gradient, bool is_causal,"
    " float scale) -> (Tensor, Tensor, Tensor)"
)
def _attend_unmasked_backward(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Any:
    return tuple(map(torch.empty_like, (q, k, v)))


@_declared("(Tensor logits, Tensor labels, int ignore_index) -> (Tensor, Tensor)")
def _cross_entropy(logits: Tensor, labels: Tensor, _: int) -> Any:
    return _wide(logits, labels.shape), _wide(logits, labels.shape)


@_declared("(Tensor logits, Tensor labels, Tensor logsumexp, Tensor gradient, int ignore_index) -> Tensor")
def _cross_entropy_backward(logits: Tensor, *_: Any) -> Tensor:
    return logits.new_empty(logits.shape)


_LIBRARY.define("barrier(Tensor[] tensors) -> ()")
_LIBRARY.define("site(Tensor[] operands, str target, str types, str config) -> Tensor[]")


def record_barrier(tensors: Any) -> None:
    """Pass the tensors through one `stablehlo.optimization_barrier`, in place."""
    values = [tensor.alias.read() for tensor in tensors]
    types = [value.type for value in values]
    barrier = GraphNode(Verbatim("stablehlo.optimization_barrier", {}), values, types)
    for tensor, value in zip(tensors, barrier.results):
        tensor.alias.write(value)


def record_site(operands: Any, target: str, types: str, config: str) -> Any:
    """Add a `stablehlo.custom_call`. `types` lists the shape and the dtype of each result, as JSON."""
    call = Verbatim("stablehlo.custom_call", {"call_target_name": target, "backend_config": config})
    results = [Type(tuple(shape), getattr(torch, dtype)) for shape, dtype in json.loads(types)]
    return list(map(owning, GraphNode(call, [operand.alias.read() for operand in operands], results).results))


def _scale(q: Tensor, scale: float | None) -> Any:
    return q.shape[-1] ** -0.5 if scale is None else scale


def _suits_a_kernel(q: Tensor, k: Tensor, mask: Any) -> bool:
    return mask is None and q.dtype != torch.float64 and min(q.shape[-2], k.shape[-2]) >= _FEWEST_FOR_A_KERNEL


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    _dropout: float = 0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: Any = None,
) -> Any:
    """Record the CPU's fused attention, which PyTorch calls only without dropout."""
    if isinstance(scale, Tensor):  # It varies from call to call.
        q, scale = q * scale, 1
    if _suits_a_kernel(q, k, attn_mask):
        return _attend_unmasked(q, k, v, is_causal, _scale(q, scale))
    return _attend(q, k, v, attn_mask, is_causal, _scale(q, scale))[:2]


def attention_backward(
    gradient: Any, q: Any, k: Any, v: Any, *rest: Any, attn_mask: Any = None, scale: Any = None
) -> Any:
    output, logsumexp, _dropout, is_causal = rest
    if isinstance(scale, Tensor):
        of_queries, *others = attention_backward(
            gradient, q * scale, k, v, *rest, attn_mask=attn_mask, scale=1
        )
        return of_queries * scale, *others
    if _suits_a_kernel(q, k, attn_mask):
        return _attend_unmasked_backward(q, k, v, output, logsumexp, gradient, is_causal, _scale(q, scale))
    weights = _attend(q, k, v, attn_mask, is_causal, _scale(q, scale))[2]
    return _attend_backward(q, k, v, weights, gradient, _scale(q, scale))


def _logits_behind(log_probabilities: Tensor) -> Any:
    found = arguments_of("_log_softmax", log_probabilities)
    return found[0] if found and found[0].ndim == 2 and found[1] in (1, -1) and found[0].numel() else None


def _token_weights(labels: Tensor, weight: Any, ignore_index: int, dtype: Any) -> Tensor:
    is_counted = labels != ignore_index
    return (is_counted if weight is None else weight[labels.long() * is_counted] * is_counted).to(dtype)


def loss_of_log_softmax(
    log_probabilities: Tensor, labels: Tensor, weight: Any, reduction: int, ignore_index: int
) -> Any:
    if (logits := _logits_behind(log_probabilities)) is None:
        return NotImplemented
    losses = _cross_entropy(logits, labels, ignore_index)[0]
    weights = _token_weights(labels, weight, ignore_index, losses.dtype)
    losses, total = losses if weight is None else losses * weights, weights.sum()
    if reduction == _NO_REDUCTION:
        loss, total = losses, torch.zeros_like(total)
    else:
        loss = losses.sum() / total if reduction == _MEAN else losses.sum()
    return loss.to(log_probabilities.dtype), total.to(log_probabilities.dtype)


def log_softmax_backward_of_loss(gradient: Tensor, output: Tensor, _dim: int, dtype: Any) -> Any:
    logits, loss = _logits_behind(output), arguments_of("nll_loss_backward", gradient)
    if logits is None or loss is None or loss[1].alias.read() != output.alias.read():
        return NotImplemented
    of_loss, _, labels, weight, reduction, ignore_index, _ = loss
    logsumexp = _cross_entropy(logits, labels, ignore_index)[1]
    weights = _token_weights(labels, weight, ignore_index, logsumexp.dtype)
    of_losses = weights * (of_loss / weights.sum() if reduction == _MEAN else of_loss)
    return _cross_entropy_backward(logits, labels, logsumexp, of_losses, ignore_index).to(dtype)
