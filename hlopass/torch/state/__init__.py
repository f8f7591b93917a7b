"""Where the values of the user's tensors are, and how eager code gets them back.

Nothing here depends on how a function is recorded.
"""

from hlopass.torch.state._device_checks import Verdict as Verdict
from hlopass.torch.state._device_checks import require_verdicts as require_verdicts
from hlopass.torch.state._device_residency import LOST as LOST
from hlopass.torch.state._device_residency import PENDING as PENDING
from hlopass.torch.state._device_residency import Contents as Contents
from hlopass.torch.state._device_residency import Residence as Residence
from hlopass.torch.state._device_residency import Stack as Stack
from hlopass.torch.state._device_residency import all_processes_asking as all_processes_asking
from hlopass.torch.state._eager_use import READER as READER
from hlopass.torch.state._eager_use import notice_eager_use as notice_eager_use
from hlopass.torch.state._eager_use import notice_op as notice_op
from hlopass.torch.state._eager_use import run_eagerly as run_eagerly
from hlopass.torch.state._geometry import CPU as CPU
from hlopass.torch.state._geometry import Geometry as Geometry
from hlopass.torch.state._geometry import Layout as Layout
from hlopass.torch.state._geometry import Type as Type
from hlopass.torch.state._geometry import dense as dense
from hlopass.torch.state._geometry import dense_like as dense_like
from hlopass.torch.state._memory import Reader as Reader
from hlopass.torch.state._memory import TensorMemory as TensorMemory
from hlopass.torch.state._memory import bring_all_home as bring_all_home
from hlopass.torch.state._memory import bring_home as bring_home
from hlopass.torch.state._memory import live_tensors as live_tensors
from hlopass.torch.state._memory import memory_of as memory_of
from hlopass.torch.state._memory import new_blank as new_blank
from hlopass.torch.state._memory import new_tensor as new_tensor
from hlopass.torch.state._memory import peek as peek
from hlopass.torch.state._memory import send_away as send_away
from hlopass.torch.state._signals import interruptible as interruptible
from hlopass.torch.state._signals import postponing_signals as postponing_signals
from hlopass.torch.state._state import Entry as Entry
from hlopass.torch.state._state import State as State
from hlopass.torch.state._state import weights_of as weights_of
from hlopass.torch.state._thread_turns import TURNS as TURNS
from hlopass.torch.state._trees import Structure as Structure
from hlopass.torch.state._trees import Tree as Tree
from hlopass.torch.state._trees import map_tensors as map_tensors
from hlopass.torch.state._trees import tensors_in as tensors_in
