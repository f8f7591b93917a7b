"""From a module to the code of an executable: the checks that XLA lacks, the cache, the worker and `.hlox`.

It is not part of the public API.
"""

from hlopass.compiling._artifact import Artifact as Artifact
from hlopass.compiling._artifact import read_artifact as read_artifact
from hlopass.compiling._artifact import write_artifact as write_artifact
from hlopass.compiling._artifact_builder import artifact_for as artifact_for
from hlopass.compiling._cache import Cache as Cache
from hlopass.compiling._cache import cache_key as cache_key
from hlopass.compiling._environment import compiler_versions as compiler_versions
from hlopass.compiling._environment import digest_of as digest_of
from hlopass.compiling._environment import machine_digest as machine_digest
from hlopass.compiling._faults import avoid_faults as avoid_faults
from hlopass.compiling._job import STAND_IN_PREFIX as STAND_IN_PREFIX
from hlopass.compiling._job import Job as Job
from hlopass.compiling._job import job_for as job_for
from hlopass.compiling._program import PARTITIONING_HOOKS as PARTITIONING_HOOKS
from hlopass.compiling._program import Program as Program
from hlopass.compiling._program import least_argument_bytes as least_argument_bytes
from hlopass.compiling._program import process_tie as process_tie
from hlopass.compiling._program import shared_identity as shared_identity
from hlopass.compiling._refusals import CompilerRefusal as CompilerRefusal
from hlopass.compiling._refusals import explain_failure as explain_failure
from hlopass.compiling._report import TOKEN as TOKEN
from hlopass.compiling._report import Buffer as Buffer
from hlopass.compiling._report import CollectiveCount as CollectiveCount
from hlopass.compiling._report import Memory as Memory
from hlopass.compiling._report import Report as Report
from hlopass.compiling._report import from_json as from_json
from hlopass.compiling._report import to_json as to_json
from hlopass.compiling._settings import DISABLED_PASSES as DISABLED_PASSES
from hlopass.compiling._settings import YNNPACK_FUSIONS as YNNPACK_FUSIONS
from hlopass.compiling._settings import advised_options as advised_options
from hlopass.compiling._worker import in_worker as in_worker
