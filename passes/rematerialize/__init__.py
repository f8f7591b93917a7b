"""Recomputes each layer of a training step in the backward pass. `docs/rematerialize.md` has a picture."""

from hlopass.passes.rematerialize._fitting import loops_pay
from hlopass.passes.rematerialize._pass import Rematerialize, rematerialize

__all__ = ["Rematerialize", "loops_pay", "rematerialize"]
