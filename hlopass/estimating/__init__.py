"""Says what takes a program's memory and time.

The compiler's dump is read into a *ledger*, which names ops only by number. An *estimate* puts that in the
model's own terms, and a *profile* sets measured times beside it. This package is not part of the public API.
"""

from hlopass.estimating._estimate import estimate as estimate
from hlopass.estimating._estimate import positive_size as positive_size
from hlopass.estimating._estimate import require_fit as require_fit
from hlopass.estimating._figures import CollectiveCost as CollectiveCost
from hlopass.estimating._figures import Estimate as Estimate
from hlopass.estimating._figures import Finding as Finding
from hlopass.estimating._figures import LiveBuffer as LiveBuffer
from hlopass.estimating._figures import StepTime as StepTime
from hlopass.estimating._figures import describe_finding as describe_finding
from hlopass.estimating._figures import module_of as module_of
from hlopass.estimating._profiling import Profile as Profile
from hlopass.estimating._profiling import Timing as Timing
from hlopass.estimating._profiling import profile as profile
