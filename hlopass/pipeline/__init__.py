"""Passes, what they are given, and how they are found and listed.

A *setting* is an argument of `hlopass.run`, which holds for every pass. An *option* is a field of one pass.
"""

from hlopass.pipeline._builder import PipelineSpec as PipelineSpec
from hlopass.pipeline._builder import build_pipeline as build_pipeline
from hlopass.pipeline._builder import build_stages as build_stages
from hlopass.pipeline._context import RUNNING as RUNNING
from hlopass.pipeline._context import Context
from hlopass.pipeline._context import RunningPass as RunningPass
from hlopass.pipeline._directives import ChooseSchedule as ChooseSchedule
from hlopass.pipeline._directives import SetTarget as SetTarget
from hlopass.pipeline._dump_ir import Showing as Showing
from hlopass.pipeline._help import describe as describe
from hlopass.pipeline._help import overview as overview
from hlopass.pipeline._kernels import Kernel as Kernel
from hlopass.pipeline._kernels import KernelRequest as KernelRequest
from hlopass.pipeline._options import MemoryLimit, Size
from hlopass.pipeline._options import memory_limit_of as memory_limit_of
from hlopass.pipeline._pass import Pass, PassRecord, Requires, Scope
from hlopass.pipeline._pass import PipelineStage as PipelineStage
from hlopass.pipeline._registry import is_built_in as is_built_in
from hlopass.pipeline._registry import register_pipeline
from hlopass.pipeline._remarks import gathering_remarks as gathering_remarks
from hlopass.pipeline._remarks import is_heard as is_heard
from hlopass.pipeline._remarks import remark as remark
from hlopass.pipeline._remarks import say as say
from hlopass.pipeline._user_code import import_user_module as import_user_module
from hlopass.pipeline._user_code import importing_beside as importing_beside
from hlopass.pipeline._user_code import summary as summary
from hlopass.pipeline._user_code import user_frames as user_frames

__all__ = [
    "Context",
    "MemoryLimit",
    "Pass",
    "PassRecord",
    "Requires",
    "Scope",
    "Size",
    "register_pipeline",
]
