"""Reads what the compiler dumps once it has assigned buffers, and sums it up as a `Ledger`.

jaxlib shows an HLO instruction's shape and attributes only as text, and has no reader for the other files.
"""

from hlopass.estimating.dumps._folder import finished_dump as finished_dump
from hlopass.estimating.dumps._folder import read_ledger as read_ledger
from hlopass.estimating.dumps._hlo import TAG_PREFIX as TAG_PREFIX
from hlopass.estimating.dumps._ledger import LEDGER_FORMAT as LEDGER_FORMAT
from hlopass.estimating.dumps._ledger import Devices as Devices
from hlopass.estimating.dumps._ledger import HloCollective as HloCollective
from hlopass.estimating.dumps._ledger import Ledger as Ledger
from hlopass.estimating.dumps._ledger import Resident as Resident
from hlopass.estimating.dumps._ledger import Tags as Tags
from hlopass.estimating.dumps._ledger import Transfer as Transfer
from hlopass.estimating.dumps._ledger import Work as Work
from hlopass.estimating.dumps._work import TRITON_TARGET as TRITON_TARGET
