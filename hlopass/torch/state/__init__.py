"""The tensors that a step keeps from one call to the next, and where their values are.

Nothing here depends on how a function is traced.
"""

from hlopass.torch.state._guards import Guards as Guards
from hlopass.torch.state._holdings import Group as Group
from hlopass.torch.state._holdings import Holding as Holding
from hlopass.torch.state._holdings import Shelf as Shelf
from hlopass.torch.state._holdings import born_on_the_devices as born_on_the_devices
from hlopass.torch.state._holdings import bring_home as bring_home
from hlopass.torch.state._holdings import holding_of as holding_of
from hlopass.torch.state._holdings import overwrite as overwrite
from hlopass.torch.state._holdings import regroup as regroup
from hlopass.torch.state._holdings import take_to_devices as take_to_devices
from hlopass.torch.state._hyperparameters import LEARNING_RATE as LEARNING_RATE
from hlopass.torch.state._hyperparameters import Hyperparameter as Hyperparameter
from hlopass.torch.state._hyperparameters import HyperparameterWatch as HyperparameterWatch
from hlopass.torch.state._hyperparameters import hyperparameters as hyperparameters
from hlopass.torch.state._initial_state import initial_states as initial_states
from hlopass.torch.state._overlaps import overlapping_pairs as overlapping_pairs
from hlopass.torch.state._overlaps import repeats_elements as repeats_elements
from hlopass.torch.state._snapshots import Memo as Memo
from hlopass.torch.state._snapshots import are_same as are_same
from hlopass.torch.state._state import Entry as Entry
from hlopass.torch.state._state import State as State
from hlopass.torch.state._state import weights_of as weights_of
from hlopass.torch.state._trees import Structure as Structure
from hlopass.torch.state._trees import Tree as Tree
from hlopass.torch.state._trees import update_object as update_object
from hlopass.torch.state._turns import postponing_signals as postponing_signals
from hlopass.torch.state._turns import turn as turn
from hlopass.torch.state._turns import uninterrupted as uninterrupted
from hlopass.torch.state._watching import reads_only_metadata as reads_only_metadata
from hlopass.torch.state._watching import release as release
from hlopass.torch.state._watching import watch_of as watch_of
from hlopass.torch.state._weak_bag import WeakBag as WeakBag
