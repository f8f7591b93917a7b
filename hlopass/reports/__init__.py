"""Plain data about a compile: its job, its report, and the `.hlox` file that stores the result.

It is not part of the public API.
"""

from hlopass.reports._artifact import Artifact as Artifact
from hlopass.reports._artifact import read_artifact as read_artifact
from hlopass.reports._artifact import write_artifact as write_artifact
from hlopass.reports._estimate import CollectiveCost as CollectiveCost
from hlopass.reports._estimate import Estimate as Estimate
from hlopass.reports._estimate import Finding as Finding
from hlopass.reports._estimate import LiveBuffer as LiveBuffer
from hlopass.reports._estimate import StepTime as StepTime
from hlopass.reports._estimate import layer_of as layer_of
from hlopass.reports._estimate import module_of as module_of
from hlopass.reports._job import CompilerRefusal as CompilerRefusal
from hlopass.reports._job import Job as Job
from hlopass.reports._plan import Candidate as Candidate
from hlopass.reports._plan import Plan as Plan
from hlopass.reports._plan import RuledOut as RuledOut
from hlopass.reports._profile import PROFILE_FORMAT as PROFILE_FORMAT
from hlopass.reports._profile import Chip as Chip
from hlopass.reports._profile import Profile as Profile
from hlopass.reports._profile import Resident as Resident
from hlopass.reports._profile import Tags as Tags
from hlopass.reports._profile import Transfer as Transfer
from hlopass.reports._profile import Work as Work
from hlopass.reports._report import TOKEN as TOKEN
from hlopass.reports._report import Buffer as Buffer
from hlopass.reports._report import CollectiveCount as CollectiveCount
from hlopass.reports._report import Memory as Memory
from hlopass.reports._report import Report as Report
from hlopass.reports._report import format_bytes as format_bytes
from hlopass.reports._report import from_json as from_json
from hlopass.reports._report import to_json as to_json
