"""Finds softmax attention and its backward pass, and puts composites in their place.

*Scores* are the products of each query with each key, and *weights* are their softmax.
`docs/raise-attention.md` has a worked example.

| Step | File |
|---|---|
| Say which of the scores' axes lie where in a value, however it was reshaped or scaled | `_layouts` |
| Collect the ops between the matmuls | `_scores` |
| Write their values as polynomials | `_polynomials` |
| Prove that those are a softmax and its gradient, and find the operands | `_proof` |
| Take the logits apart, and prove what the mask is | `_logits`, `_masks`, `_positions` |
| Bring all that was found into one order, and emit the composites | `_finding`, `_replacement` |
| Shrink the biases that depend only on distance | `_distances` |
"""

from hlopass.passes.raise_attention._pass import RaiseAttention

__all__ = ["RaiseAttention"]
