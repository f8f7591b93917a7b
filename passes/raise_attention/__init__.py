"""Finds softmax attention and its backward pass, and puts composites in their place.

*Scores* are the products of each query with each key, and *weights* are their softmax.
`docs/raise-attention.md` has a worked example.

| Step | File |
|---|---|
| Say which of the scores' axes lie where in a value, however it was reshaped | `_layouts` |
| Collect the ops between the matmuls | `_scores` |
| Write their values as polynomials | `_expanding`, `_algebra` |
| Prove that those are a softmax and its gradient, and find the operands | `_matching`, `_views` |
| Take the logits apart, and prove what the mask is | `_logits`, `_sinks`, `_masks`, `_positions` |
| Emit the composites | `_replacing`, `_emitting`, `_arranging` |
"""

from hlopass.passes.raise_attention._pass import RaiseAttention

__all__ = ["RaiseAttention"]
