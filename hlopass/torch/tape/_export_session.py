"""The session of an export: its inputs have no values, and nothing runs."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from hlopass.compat import dispatching, pytorch, tensors
from hlopass.compat.dispatch_keys import plainly
from hlopass.errors import HlopassError
from hlopass.ir import Module
from hlopass.torch.recorder import GraphValue, Seeds, build_module, evaluated, new_constant, nodes_before
from hlopass.torch.state import (
    CPU,
    LOST,
    PENDING,
    READER,
    Contents,
    Geometry,
    Layout,
    TensorMemory,
    dense,
    dense_like,
    map_tensors,
    memory_of,
    new_tensor,
    peek,
    tensors_in,
)
from hlopass.torch.tape._kernels import install
from hlopass.torch.tape._ops import AtenOp
from hlopass.torch.tape._plans import Compiled, Request
from hlopass.torch.tape._session import NeedsTorchXla, Session, Sites
from hlopass.torch.tape._steps import Tape, TapeStep
from hlopass.torch.tracing import (
    REWRITE,
    Tracer,
    cannot_record,
    changed_outer_tensor,
    needed_value,
    outer_weight,
    reads_memory,
    remedy_for,
)


class _Draws:
    """Gives each random draw a seed, which is computed from the one that the module takes.

    A draw takes a number from the real generator that it names, and is known by that number. So where the
    function restores a generator, as a checkpoint does, it meets the same numbers and repeats its draws.
    """

    def __init__(self) -> None:
        self.seeds = Seeds()
        self._by_number: dict[int, GraphValue] = {}
        self._restoring = ExitStack()
        self._outer_seeds: dict[int, int] = {}
        self._own: dict[int, Any] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Notice the generators that the block uses, and leave them as they were."""
        with self._restoring, dispatching.noting_new_generators(self._note_own):
            self._borrow(torch.default_generator)
            yield

    def take(self, generator: Any) -> GraphValue:
        generator = generator or torch.default_generator
        key = dispatching.generator_id(generator)
        if key not in self._own and key not in self._outer_seeds:
            self._restoring.callback(generator.set_state, generator.get_state())
            self._outer_seeds[key] = generator.initial_seed()
        number = torch.randint(2**62, (), generator=generator, device=generator.device).cpu()
        if generator.initial_seed() != self._outer_seeds.get(key):
            return new_constant(number)  # The function seeded it, so each eager call would draw the same.
        if int(number) not in self._by_number:
            self._by_number[int(number)] = self.seeds.take()
        return self._by_number[int(number)]

    def _borrow(self, generator: Any) -> None:
        """Give a generator a seed that the function cannot choose, so that any `manual_seed` shows."""
        self._restoring.callback(generator.set_state, generator.get_state())
        self._outer_seeds[dispatching.generator_id(generator)] = generator.seed()

    def _note_own(self, generator: Any) -> None:
        self._own[dispatching.generator_id(generator)] = generator


class _ExportSession(Session):
    is_exporting = defers_scalars = True
    draws_on_the_host = varies_hyperparameters = False

    def __init__(self, platform: str) -> None:
        super().__init__(Tape(tries_lowerings=False), platform)
        self.stands_in_for_cuda, self.draws = True, _Draws()
        self._outer_slots: set[int] = set()
        self.constants: dict[int, tuple[Any, Any]] = {}
        """By its id, each tensor from outside that was read, with the blank that stands for it."""

    def new_input(self, geometry: Geometry, constant: Any = None) -> torch.Tensor:
        tensor, memory = new_tensor(Layout.of(geometry, CPU), PENDING)
        self.attach(memory, self.add_input(memory.layout, LOST, constant))
        return tensor

    def take_literal(self, tensor: torch.Tensor) -> torch.Tensor:
        with plainly():
            value = peek(tensor).to(CPU, memory_format=torch.contiguous_format, copy=True)
            return self.new_input(dense_like(tensor), value)

    def admit(self, tensor: torch.Tensor, numbers: list[Any], *, is_written: bool) -> Any:
        """Admit a tensor, and make a constant of one from outside."""
        if not ((memory := memory_of(tensor)) and memory.segment is self):
            tensor = self._constant_for(tensor)
        return super().admit(tensor, numbers, is_written=is_written)

    def _constant_for(self, tensor: torch.Tensor) -> torch.Tensor:
        root = pytorch.root_of(tensor)
        if pytorch.plain_tensor(tensor).is_xla:
            raise NeedsTorchXla
        if tensor.is_meta or tensor.requires_grad or isinstance(root, torch.nn.Parameter):
            raise outer_weight()
        _require_dense(tensor)
        # A view of it is read through the whole, which is then one constant however many views there are.
        is_whole = Geometry.of(root).is_dense and not root.storage_offset() and root.dtype == tensor.dtype
        source = root if is_whole and root.numel() <= 2 * tensor.numel() and not tensor.is_conj() else tensor
        if id(source) not in self.constants:
            self._outer_slots.add(len(self.memories))
            self.constants[id(source)] = source, self.take_literal(source)
        self.constants.setdefault(id(root), (root, None))
        blank = self.constants[id(source)][1]
        if source is tensor:
            return blank
        return blank.as_strided(*Geometry.of(tensor)[::2], tensor.storage_offset())

    def take(self, op: AtenOp, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        returned = super().take(op, args, kwargs)
        if not self._outer_slots.isdisjoint(self.cursor.written):
            raise changed_outer_tensor()
        return returned

    def run_in_pytorch(
        self, op: AtenOp, args: Sequence[Any], kwargs: dict[str, Any], reason: Any = None
    ) -> Any:
        """Have PyTorch compute an op whose operands depend on no input, as constants. Refuse any other."""
        if pytorch.names_xla(kwargs):
            raise NeedsTorchXla
        memories = filter(None, map(memory_of, tensors_in((args, kwargs))))
        is_constant = all(
            memory.segment is not self or self._value_in(memory).node.is_constant for memory in memories
        )
        if op.writes or op.draws or not is_constant:
            if reader := READER.get():
                raise needed_value(reader, remedy_for("nonzero"))
            raise cannot_record(op.overload, reason)
        with plainly():
            args, kwargs = map_tensors(peek, (args, kwargs))
            returned = op.overload(*args, **kwargs)
        for tensor in tensors_in(returned):
            _require_dense(tensor)
        return map_tensors(self.take_literal, returned)

    def _value_in(self, memory: TensorMemory) -> GraphValue:
        with plainly():
            return self.replay().value_of(memory.slot)

    def read(self, memory: TensorMemory) -> Contents:
        if not (value := self._value_in(memory)).node.is_constant:
            raise needed_value(READER.get() or "item", remedy_for(READER.get()))
        return Contents(host=evaluated([value])[0].clone())

    def device_of_results(self, op: AtenOp, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if pytorch.names_xla(kwargs) or kwargs.get("layout") not in (None, torch.strided):
            raise NotImplementedError("a result that is not dense")
        return CPU

    def draw_seed(self, generator: Any) -> Any:
        with plainly():
            return self.draws.take(generator)

    def check(self, step: TapeStep) -> None:
        """Check nothing, since a module cannot raise."""

    def compile(self, request: Request) -> Compiled:
        raise NotImplementedError

    def is_state(self, tensor: torch.Tensor) -> bool:
        return False

    def forget_lost_tensors(self) -> None:
        """Do nothing, since the caller's objects are put back whole."""

    def discard(self) -> None:
        self.known = {}
        super().discard()


class _WithoutMemory(dispatching.PassingOn):
    """Has `torch.empty` recorded too, since an export's tensors may be far too large for the host."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is not torch.ops.aten.empty.memory_format:
            return super().__torch_dispatch__(op, types, args, kwargs)
        options = dict(kwargs or {})
        with plainly():
            like = torch.empty(args[0], device="meta", memory_format=options.pop("memory_format", None))
        return torch.ops.aten.empty_strided(like.shape, like.stride(), **options)


def _require_dense(tensor: torch.Tensor) -> None:
    if tensors.has_own_dispatch(tensor) and not pytorch.is_fake(tensor):
        raise HlopassError(
            f"a {type(tensor).__name__} computes its ops in its own way, and cannot be traced",
            notes=["pass the plain tensors that it holds"],
        )
    if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
        raise HlopassError(
            "only dense tensors can be traced", notes=["call to_dense() or dequantize() first"]
        )


class Recorder(Sites, Tracer):
    """hlopass's own tracer."""

    def __init__(self, platform: str) -> None:
        install()
        self._session = _ExportSession(platform)
        self._inputs: list[int] = []

    @contextmanager
    def session(self, inputs: Sequence[Any], optimizers: Sequence[torch.optim.Optimizer]) -> Iterator[None]:
        if any(pytorch.plain_tensor(tensor).is_xla for tensor in inputs):
            raise NeedsTorchXla
        try:
            yield
        finally:
            self._session.discard()

    def stand_in(self, tensor: torch.Tensor) -> torch.Tensor:
        _require_dense(tensor)
        geometry = Geometry.of(tensor)._replace(offset=0)
        self._inputs.append(len(self._session.memories))
        with plainly():
            return self._session.new_input(geometry if geometry.is_nested else dense(geometry.type))

    def is_traced(self, tensor: torch.Tensor) -> bool:
        memory = memory_of(tensors.unwrapped(tensor))
        return bool(memory and memory.segment is self._session)

    def has_read(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._session.constants

    def is_loss(self, tensor: torch.Tensor) -> bool:
        return self._session.slot_of(tensor) in self._session.losses

    @contextmanager
    def running(self, module_paths: Mapping[int, str]) -> Iterator[None]:
        session = self._session
        session.tape.module_paths.update(module_paths)
        session.places.outermost = sys._getframe(2)
        # Under a dispatch mode, PyTorch's own ops take their paths that read no values.
        with session.draws.watching(), session.running(), _WithoutMemory():
            yield

    def refusal(self, error: Exception) -> HlopassError | None:
        return needed_value("native code", REWRITE) if reads_memory(error) else None

    def module(self, outputs: Sequence[torch.Tensor], source: str) -> Module:
        session = self._session
        with session.running(), torch.no_grad():
            copies = [output if session.slot_of(output) is not None else output.clone() for output in outputs]
        with plainly():
            replay, seed = session.replay(), session.draws.seeds.first
            values = [replay.value_of(memory_of(copy).slot) for copy in copies]  # type: ignore[union-attr]
            inputs = list(map(replay.first_value_of, self._inputs))
            if seed.node in nodes_before(values):
                inputs.append(seed)
            return build_module(inputs, values, session.platform, source)
