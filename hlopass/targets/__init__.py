"""What a module is compiled for, and all that hlopass knows of the hardware.

A *platform* is a kind of hardware with a compiler of its own. A *chip* is one model of it. A *target* is
either a number of chips, which need not be attached, or the attached devices of a platform.
"""

from hlopass.targets._chips import CHIPS, Chip, Links, Torus
from hlopass.targets._platforms import PLATFORMS as PLATFORMS
from hlopass.targets._target import Target

__all__ = ["CHIPS", "Chip", "Links", "Target", "Torus"]
