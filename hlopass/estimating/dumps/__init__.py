"""Reads what the compiler dumps once it has assigned buffers, and sums it up as a `Profile`.

jaxlib shows an HLO instruction's shape and attributes only as text, and has no reader for the other files.
"""

from hlopass.estimating.dumps._hlo import TAG_PREFIX as TAG_PREFIX
from hlopass.estimating.dumps._profile import PROFILE_FORMAT as PROFILE_FORMAT
from hlopass.estimating.dumps._profile import Collective as Collective
from hlopass.estimating.dumps._profile import Devices as Devices
from hlopass.estimating.dumps._profile import Profile as Profile
from hlopass.estimating.dumps._profile import Resident as Resident
from hlopass.estimating.dumps._profile import Tags as Tags
from hlopass.estimating.dumps._profile import Work as Work
from hlopass.estimating.dumps._reading import finished_dump as finished_dump
from hlopass.estimating.dumps._reading import read_profile as read_profile
