"""Runs the calls to cuDNN's attention on a CPU, by their contract, so that all that surrounds them can be tested.

It reads the custom calls themselves: their operands in XLA's order, and their configuration. Whatever cuDNN leaves
undefined is NaN here, and so is all that a call gives if its lengths or offsets break a rule.
"""

import json

import jax
import jax.numpy as jnp

from hlopass.jax import emit

CUDNN = "__cudnn$fmhaSoftmax"


def calls_to_cudnn(module):
    return [op for op in module.find("stablehlo.custom_call") if op.target.startswith(CUDNN)]


def with_reference_for_cudnn(module):
    module = module.copy()
    for op in calls_to_cudnn(module):
        config = json.loads(op.attributes["backend_config"])["cudnn_fmha_backend_config"]
        assert (config["fmha_scale"], config["dropout_rate"]) == (1, 0)
        settings = config["mask_type"], config["sliding_window_length"], config["max_seg_per_batch"]
        with op.building():
            op.replace_with(*emit(_forward if op.target == CUDNN else _backward, *settings, *op.operands))
    return module


class _Sequences:
    """The batch as cuDNN sees it: `[sequences, tokens, heads, features]`, each read from its offset."""

    def __init__(self, mask_type, window, per_example, q, k, extents):
        assert len(extents) == (4 if per_example > 1 else 2 * ("PADDING" in mask_type))
        assert q.shape[-1] % 8 == 0 and all(array.dtype == jnp.int32 for array in extents)
        count, self._tokens = len(q) * per_example, [jnp.arange(array.shape[1]) for array in (q, k)]
        lengths = [array.ravel() for array in extents[:2]] or [
            jnp.full(count, len(own)) for own in self._tokens
        ]
        self._starts = [len(own) * jnp.arange(count) for own in self._tokens]
        self._is_valid = ((lengths[0] > 0) == (lengths[1] > 0)).all()
        for side, (offsets, array) in enumerate(zip(extents[2:], (q, k))):
            starts, rest = jnp.divmod(offsets.ravel()[: count + 1], array[0, 0].size)
            self._starts[side], is_used = starts[:-1], lengths[side] > 0
            self._is_valid &= ~rest.any() & (starts[0] >= 0) & (starts[-1] <= array.shape[0] * array.shape[1])
            self._is_valid &= (jnp.diff(starts) >= lengths[side]).all() & (is_used[1:] <= is_used[:-1]).all()
        for own, length in zip(self._tokens, lengths):
            self._is_valid &= ((length >= (per_example == 1)) & (length <= len(own))).all()
        self.is_real = [own < length[:, None] for own, length in zip(self._tokens, lengths)]
        distances = self._tokens[0][:, None] - self._tokens[1]
        self.seen = self.is_real[0][:, None, :, None] & self.is_real[1][:, None, None, :]
        self.seen &= (distances >= 0) | ("CAUSAL" not in mask_type)
        self.seen &= (distances < window) | (not window)
        self._is_valid &= (self.seen.any(-1)[:, 0] == self.is_real[0]).all()

    def read(self, side, array, heads):
        rows = array.reshape(-1, *array.shape[2:]).at[self._places(side)].get(mode="fill", fill_value=0)
        return jnp.repeat(rows.astype("f4"), heads // array.shape[2], 2)

    def written(self, side, rows, like):
        """XLA's results are `[batch, heads, tokens, features]`."""
        rows = rows.reshape(*rows.shape[:2], like.shape[2], -1, rows.shape[-1]).sum(3)
        whole = jnp.full((like.shape[0] * like.shape[1], *like.shape[2:]), jnp.nan)
        whole = whole.at[self._places(side)].set(rows, mode="drop").reshape(like.shape)
        return jnp.where(self._is_valid, whole, jnp.nan).astype(like.dtype).swapaxes(1, 2)

    def _places(self, side):
        return jnp.where(self.is_real[side], self._starts[side][:, None] + self._tokens[side], 2**30)


def _forward(mask_type, window, per_example, q, k, v, *extents):
    batch, heads = _Sequences(mask_type, window, per_example, q, k, extents), q.shape[2]
    scores = jnp.einsum("sqhd,skhd->shqk", batch.read(0, q, heads), batch.read(1, k, heads))
    logsumexp = jax.nn.logsumexp(scores, -1, where=batch.seen)
    weights = jnp.where(batch.seen, jnp.exp(scores - logsumexp[..., None]), 0)
    output = jnp.einsum("shqk,skhd->sqhd", weights, batch.read(1, v, heads))
    return (
        batch.written(0, output, q),
        jnp.where(batch.is_real[0][:, None], logsumexp, jnp.nan),
        jnp.zeros(0, "u1"),
    )


def _backward(mask_type, window, per_example, *arrays):
    """Like cuDNN, it trusts the log-sum-exp and the output that it is given."""
    *given, logsumexp, gradient, output = arrays[:6]
    batch, heads = _Sequences(mask_type, window, per_example, *given[:2], arrays[6:]), output.shape[2]
    q, k, v, gradient, output = (
        batch.read(*pair, heads) for pair in zip((0, 1, 1, 0, 0), (*given, gradient, output))
    )
    weights = jnp.where(batch.seen, jnp.exp(jnp.einsum("sqhd,skhd->shqk", q, k) - logsumexp[..., None]), 0)
    means = jnp.einsum("sqhd,sqhd->shq", gradient, output)[..., None]
    pulled = weights * (jnp.einsum("sqhd,skhd->shqk", gradient, v) - means)
    found = (
        jnp.einsum("shqk,skhd->sqhd", pulled, k),
        jnp.einsum("shqk,sqhd->skhd", pulled, q),
        jnp.einsum("shqk,sqhd->skhd", weights, gradient),
    )
    return *map(batch.written, (0, 1, 1), found, given), jnp.zeros(0, "u1")
