"""From a module to an `Executable`: the checks that XLA lacks, the cache, and the worker process.

It is not part of the public API.
"""

from hlopass.compiling._cache import Cache as Cache
from hlopass.compiling._compile import compile as compile
from hlopass.compiling._environment import compiler_versions as compiler_versions
from hlopass.compiling._estimate import estimate as estimate
from hlopass.compiling._executable import Executable as Executable
from hlopass.compiling._jobs import shared_identity as shared_identity
from hlopass.compiling._loading import load_executable as load_executable
from hlopass.compiling._program import Program as Program
from hlopass.compiling._program import least_argument_bytes as least_argument_bytes
