"""Says whether a stock model trains on a target, from its config alone. `docs/fit.md` has the method.

A *trial* is the model's step at one batch and length. The *verdict* is that of the largest trial that fits.
This package is not part of the public API.
"""

from hlopass.fitting._fit import fit as fit
from hlopass.fitting._verdict import Alternative as Alternative
from hlopass.fitting._verdict import Fit as Fit
from hlopass.fitting._verdict import TrainingRecipe as TrainingRecipe
