"""From a dump folder to a `Ledger`."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import jaxlib.version

from hlopass.errors import HlopassError
from hlopass.estimating.dumps._collectives import collectives_in, gathers_before
from hlopass.estimating.dumps._hlo import Computation, Hlo, Instruction, UnexpectedDump, trip_count
from hlopass.estimating.dumps._ledger import Devices, HloCollective, Ledger, Transfer, Work
from hlopass.estimating.dumps._memory import read_memory
from hlopass.estimating.dumps._work import is_free, transfer_of, work_of

_USAGE_REPORT = "-memory-usage-report.txt"
_TEXT, _ASSIGNMENT, _LIVE_RANGES = ".txt", "-buffer-assignment.txt", "-live-range.txt"
# libtpu writes this file after those that are read here. If the program does not fit, it stops in its place.
_LAST_ON_A_TPU = "_after_buffer_assignment.txt"
# From jaxlib 0.11 on, each file is written by a thread of its own. Before, the usage report came last.
_WRITES_IN_PARALLEL = jaxlib.version.__version_info__ >= (0, 11)
# A TPU's numbered memory spaces are other memories than HBM. A GPU's are parts of it, but for 5, the host's.
_SPACE_ON_A_CARD = re.compile(r"color (?!5,)\d+, |S\((?!5\))\d+\)")


def finished_dump(folder: Path, platform: str, *, has_stopped: bool) -> str | None:
    """Return the start that the dump's paths share, once all that `read_ledger` needs is written.

    Unless the compiler has stopped, it must be running in this process.
    """
    stems = (str(path).removesuffix(_USAGE_REPORT) for path in sorted(folder.glob(f"*{_USAGE_REPORT}")))
    return next((stem for stem in stems if has_stopped or _is_finished(stem, platform)), None)


def _is_finished(stem: str, platform: str) -> bool:
    if platform == "tpu":
        return Path(stem + _LAST_ON_A_TPU).exists()
    return not _WRITES_IN_PARALLEL or all(
        _is_written(Path(stem + end)) for end in (_TEXT, _ASSIGNMENT, _LIVE_RANGES)
    )


def _is_written(path: Path) -> bool:
    """Whether a file has content, and this process has closed it since."""
    if not path.exists() or not (status := path.stat()).st_size:
        return False
    for descriptor in Path("/dev/fd").iterdir():
        with suppress(OSError):  # It has just been closed.
            if os.path.samestat(os.fstat(int(descriptor.name)), status):
                return False
    return True


def read_ledger(stem: str, chip: Devices, platform: str) -> Ledger:
    try:
        text, assignment = (Path(stem + end).read_text(errors="replace") for end in (_TEXT, _ASSIGNMENT))
        if platform == "cuda":
            text, assignment = (_SPACE_ON_A_CARD.sub("", part) for part in (text, assignment))
        # An older libtpu has no such file, and puts the live ranges after the assignment.
        live_ranges = Path(stem + _LIVE_RANGES)
        hlo = Hlo(text)
        tally = _Tally(hlo, len(chip.places))
        tally.add(hlo.entry, 1)
        memory = read_memory(hlo, assignment, live_ranges.read_text() if live_ranges.exists() else assignment)
    except (UnexpectedDump, OSError, LookupError, ValueError) as error:
        raise HlopassError(
            f"this compiler's dump is not what hlopass expects: {error}",
            notes=["`hlopass compile` does not need the dump"],
        ) from error
    return Ledger(
        chip,
        *memory,
        tuple(tally.work),
        tuple(tally.collectives.values()),
        tuple(tally.transfers.values()),
        tuple(tally.uncounted_loops),
        hlo.aliased_parameters,
    )


@dataclass
class _Tally:
    hlo: Hlo
    device_count: int
    work: list[Work] = field(default_factory=list)
    collectives: dict[object, HloCollective] = field(default_factory=dict)
    transfers: dict[Instruction, Transfer] = field(default_factory=dict)
    uncounted_loops: list[tuple[int, ...]] = field(default_factory=list)
    _at: int = 0
    _started: dict[Instruction, list[object]] = field(default_factory=dict)
    """The collectives that each instruction has started."""

    def add(self, computation: Computation, count: int) -> None:
        """Add a computation that runs `count` times. A loop of unknown length counts once."""
        hlo = self.hlo
        for instruction in computation.instructions:
            if instruction.opcode == "while":
                trips = trip_count(hlo, instruction)
                if trips is None:
                    self.uncounted_loops.append(instruction.tags)
                    trips = 1
                self.add(hlo.computations[instruction.attribute("body")], count * trips)
            elif instruction.opcode in ("call", "conditional"):
                self.add(max(map(hlo.computations.__getitem__, instruction.callees), key=self._cost), count)
            else:
                self._add_instruction(instruction, count)

    def _add_instruction(self, instruction: Instruction, count: int) -> None:
        self._at += 1
        found = dict(collectives_in(self.hlo, instruction, count, self._at, self.device_count))
        for key, collective in found.items():
            self.collectives.setdefault(key, collective)
        self._started[instruction] = list(found)
        waits = instruction.opcode.endswith("-done")
        for key in self._started.get(instruction.operands[0], ()) if waits else found:
            self.collectives[key] = replace(self.collectives[key], until=self._at)
        if waits and (start := instruction.operands[0]) in self.transfers:
            self.transfers[start] = replace(self.transfers[start], until=self._at)
        if is_free(instruction):
            return
        if not found and (transfer := transfer_of(instruction, count, self._at)):
            self.transfers[instruction] = transfer
        # A fusion may compute while it carries a collective or a transfer on.
        if instruction.opcode == "fusion" or not (found or instruction in self.transfers):
            work = work_of(self.hlo, instruction, count, self._at)
            gathered = gathers_before(self.hlo, instruction) if work.is_kernel else 0
            self.work.append(replace(work, gathered_bytes=gathered))

    def _cost(self, branch: Computation) -> tuple[int, int]:
        trial = _Tally(self.hlo, self.device_count)
        trial.add(branch, 1)
        flops = sum(work.count * work.flops for work in trial.work)
        return flops, sum(work.count * work.bytes for work in trial.work)
