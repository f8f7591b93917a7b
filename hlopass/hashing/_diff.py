"""Where two canonical graphs first differ, leaving out everything that only follows from that."""

from __future__ import annotations

import re
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from hlopass.analysis import ARGUMENT, FUNCTION, PROJECTION, REGION, Node, Survey
from hlopass.dialects import ir
from hlopass.errors import SourceLocation, abridged
from hlopass.hashing._canonical import canonical_graph
from hlopass.hashing._descriptions import changed_fields, changes_beyond_type, subject_of
from hlopass.ir import LISTING_PORTS, NAME, Module, Op, Port, describe_types, require_module

Pair = tuple[Node, Node]
_ABSENT, _PRESENT = "absent", "present"


class Difference(NamedTuple):
    """One cause of two modules' hashes differing.

    `subject` is such as `arg 3` or `constant`. `aspect` is such as `sharding`, and is empty for a constant's
    value. `a` and `b` are what the two modules have there, at `location_a` and `location_b`.
    """

    subject: str
    aspect: str
    a: str
    b: str
    location_a: SourceLocation | None
    location_b: SourceLocation | None
    term: str = ""
    """What the model calls the subject: an argument's name, or an op's scope."""

    def __str__(self) -> str:
        is_port = self.subject.startswith(("arg ", "result "))
        if is_port and self.term and not self.aspect:
            return f"`{self.term}` was {'added' if self.a == _ABSENT else 'removed'} ({self.subject})"
        places = [
            f"{place.file}:{place.line}"
            for place in (self.location_a, self.location_b)
            if place and place.line
        ]
        where = f" at {' and '.join(dict.fromkeys(places))}" if places and not is_port else ""
        term = f" ({'`' + self.term + '`' if is_port else 'in ' + self.term})" if self.term else ""
        return f"{self.subject}{where}: {f'{self.aspect} ' if self.aspect else ''}{self.a} vs {self.b}{term}"

    def _about(self, origin: Op | Port | None) -> Difference:
        """Return the difference with the model's term for `origin`."""
        if origin is None:
            return self
        return self._replace(term=(origin.name or "") if isinstance(origin, Port) else origin.scope)


def diff(a: Module, b: Module) -> list[Difference]:
    """The causes of a difference in canonical hash, earliest first. Empty only for equal hashes.

    Arguments and results that have names are paired by those.
    """
    require_module(a)
    require_module(b)
    roots = (canonical_graph(Survey(a)), canonical_graph(Survey(b)))
    if roots[0].digest == roots[1].digest:
        return []
    found: list[Difference] = []
    unpaired: Container[str | None] = ()
    if a.entry and b.entry and a.entry.has_body and b.entry.has_body:
        arguments = _Pairing.of(a.entry.inputs, b.entry.inputs)
        results = _Pairing.of(a.entry.outputs, b.entry.outputs)
        if found := _signature_changes(arguments, results):
            a, b = _lined_up(a, b, arguments, results)
            roots = (canonical_graph(Survey(a)), canonical_graph(Survey(b)))
            unpaired = {port.name for port in (*arguments.added, *arguments.removed)}
    found += (cause for cause in _GraphComparison(a, b).run(roots) if cause.term not in unpaired)
    distinct: dict[Difference, Difference] = {}
    for cause in found:  # One line of the source that differs in each layer is one cause.
        distinct.setdefault(cause._replace(term=""), cause)
    return list(distinct.values())


def _signature_changes(arguments: _Pairing, results: _Pairing) -> list[Difference]:
    found = [
        Difference(str(port).partition(" of @")[0], "", *sides, None, None)._about(port)
        for pairing in (arguments, results)
        for ports, sides in ((pairing.added, (_ABSENT, _PRESENT)), (pairing.removed, (_PRESENT, _ABSENT)))
        for port in ports
    ]
    if arguments.is_reordered:
        first, second = (sorted(ports, key=lambda port: port.index) for ports in zip(*arguments.pairs))
        names = (abridged(", ".join(str(port.name) for port in ports)) for ports in (first, second))
        found.append(Difference("arguments", "order", next(names), next(names), None, None))
    return found


def _elements_of(node: Node) -> list[str]:
    """Return the element types of the values that a node stands for."""
    if node.label.name == PROJECTION:
        return _elements_of(node.inputs[0])
    texts = [node.label.fields["type"].value] if node.label.name == ARGUMENT else map(str, node.label.types)
    return [re.sub(r"(\d+|\?)x", "", text) for text in texts]


class _GraphComparison:
    """Walks the canonical graphs of two modules side by side. The *side* of `a` is 0, and that of `b` 1."""

    def __init__(self, a: Module, b: Module) -> None:
        self._modules = (a, b)
        self._retyped = False

    def run(self, roots: Pair) -> Iterator[Difference]:
        """Descend from the results while the two graphs line up, and report on the way back."""
        seen_a: set[bytes] = set()
        seen_b: set[bytes] = set()
        stack: list[Pair | list[Difference]] = [roots]
        found = False
        while stack:
            item = stack.pop()
            if isinstance(item, list):
                found |= bool(item)
                yield from item
                continue
            a, b = item
            # Arguments that are alike have one digest, and each of them is a cause of its own.
            is_argument = isinstance(a.origin, Port) and a.origin.is_input
            is_seen = a.digest in seen_a and b.digest in seen_b and not is_argument
            if a.digest != b.digest and not is_seen:
                seen_a.add(a.digest)
                seen_b.add(b.digest)
                differences, below = self._compare(a, b)
                stack += [differences, *reversed(below)]
        if not found and roots[0].digest != roots[1].digest:
            yield self._difference(roots, "wiring", "one dataflow", "another")

    def _compare(self, a: Node, b: Node) -> tuple[list[Difference], Sequence[Pair]]:
        """What differs at these two nodes, and the pairs to look at next."""
        pair, name = (a, b), a.label.name
        for side, (extra, other) in enumerate((pair, pair[::-1])):
            if any(source.digest == other.digest for source in extra.inputs):
                return [self._only_in(side, extra)], ()
        if name != b.label.name:
            return self._compare_unlike(a, b)
        if name == ARGUMENT:  # Which one is read is reported at the reader, and its type at the signature.
            return [], ()
        if name == FUNCTION:
            return self._compare_functions(a, b)
        found = [] if name == REGION else self._own_differences(a, b)
        if a.depth != b.depth and a.label.digest == b.label.digest:
            found.append(self._difference(pair, "region depth", str(a.depth), str(b.depth)))
        if len(a.inputs) != len(b.inputs):
            aspect = {REGION: "unused constraints and groups", "module": "functions and kernels"}.get(
                name, "inputs"
            )
            found.append(self._difference(pair, aspect, *(str(len(node.inputs)) for node in pair)))
        digests = [[source.digest for source in node.inputs] for node in pair]
        if digests[0] != digests[1] and sorted(digests[0]) == sorted(digests[1]):
            order = [digests[0].index(digest) for digest in digests[1]]
            return [*found, self._difference(pair, "operand order", str(sorted(order)), str(order))], ()
        below = list(zip(a.inputs, b.inputs))
        for index, (x, y) in enumerate(below):
            if ARGUMENT == x.label.name == y.label.name and subject_of(x) != subject_of(y):
                found.append(self._difference(pair, f"operand {index} is", subject_of(x), subject_of(y)))
        return found, below

    def _own_differences(self, a: Node, b: Node) -> list[Difference]:
        """Compare two ops or ports of one kind, leaving out what follows from an earlier change of type."""
        changes = list(changed_fields(a.label, b.label))
        types = [describe_types(node.label.types)[1:-1] for node in (a, b)]
        if types[0] != types[1]:
            inputs = [(x.label.types, y.label.types) for x, y in zip(a.inputs, b.inputs)]
            is_first = not self._retyped and all(str(x) == str(y) for x, y in inputs)
            converts = bool(inputs) and all(
                _elements_of(x) == _elements_of(y) for x, y in zip(a.inputs, b.inputs)
            )
            self._retyped = True
            if isinstance(a.origin, Port):
                changes.insert(0, ("type", types[0], types[1]))
            elif is_first:
                changes = changes or [("type", types[0], types[1])]
            else:
                changes = list(changes_beyond_type(a.label, b.label))
                if converts and _elements_of(a) != _elements_of(b):
                    changes.insert(0, ("type", types[0], types[1]))
        return [self._difference((a, b), *change) for change in changes]

    def _compare_functions(self, a: Node, b: Node) -> tuple[list[Difference], Sequence[Pair]]:
        found = [self._difference((a, b), *change) for change in changed_fields(a.label, b.label)]
        below: list[Pair] = []
        for is_input in (True, False):
            ports = [
                [port for port in node.inputs[:-1] if port.origin.is_input == is_input] for node in (a, b)
            ]
            below += zip(*ports)
        return found, [*below, (a.inputs[-1], b.inputs[-1])]

    def _compare_unlike(self, a: Node, b: Node) -> tuple[list[Difference], Sequence[Pair]]:
        """Compare two different ops. If one side only has an op more, go on past it."""
        if [source.digest for source in a.inputs] != [source.digest for source in b.inputs]:
            for side, (extra, other) in enumerate(((a, b), (b, a))):
                for source in extra.inputs:
                    if source.label.digest == other.label.digest:
                        return [self._only_in(side, extra)], [(a, source) if side else (source, b)]
        alike = [pair for pair in zip(a.inputs, b.inputs) if pair[0].label.name == pair[1].label.name]
        places = (self._location(a, 0), self._location(b, 1))
        return [Difference("op", "", subject_of(a), subject_of(b), *places)], alike

    def _only_in(self, side: int, node: Node) -> Difference:
        place = self._location(node, side)
        fields = (_ABSENT, _PRESENT, None, place) if side else (_PRESENT, _ABSENT, place, None)
        return Difference(subject_of(node), "", *fields)._about(self._origin(node, side))

    def _difference(self, pair: Pair, aspect: str, a: str, b: str) -> Difference:
        places = (self._location(pair[0], 0), self._location(pair[1], 1))
        return Difference(subject_of(pair[0]), aspect, a, b, *places)._about(self._origin(pair[0], 0))

    def _origin(self, node: Node, side: int) -> Op | Port | None:
        origin: Op | Port | ir.Operation | None = node.origin
        return Op(origin, self._modules[side]) if isinstance(origin, ir.Operation) else origin

    def _location(self, node: Node, side: int) -> SourceLocation | None:
        origin = self._origin(node, side)
        return origin.location if origin else None


class _Pairing(NamedTuple):
    """Two entries' arguments, or their results, paired by name. One that was added is then one difference."""

    pairs: list[tuple[Port, Port]]
    removed: list[Port]
    added: list[Port]

    @classmethod
    def of(cls, first: Sequence[Port], second: Sequence[Port]) -> _Pairing:
        """Pair ports by name, or by position if names do not tell them apart. Equal leftovers are renames."""
        by_name = [{port.name: port for port in ports} for ports in (first, second)]
        if any(None in named or len(named) < len(ports) for named, ports in zip(by_name, (first, second))):
            return cls(list(zip(first, second)), [], [])
        removed, added = (
            [port for name, port in own.items() if name not in other]
            for own, other in (by_name, by_name[::-1])
        )
        pairs = [(port, by_name[1][name]) for name, port in by_name[0].items() if name in by_name[1]]
        if len(removed) == len(added) or not pairs:
            return cls(sorted([*pairs, *zip(removed, added)], key=lambda pair: pair[0].index), [], [])
        return cls(pairs, removed, added)

    @property
    def is_reordered(self) -> bool:
        order = [second.index for _, second in self.pairs]
        return order != sorted(order)


def _lined_up(a: Module, b: Module, arguments: _Pairing, results: _Pairing) -> tuple[Module, Module]:
    """Return copies that have the same arguments in `a`'s order, and only the results that both have."""
    first, second = a.copy(), b.copy()
    places = {one.index: other.index for one, other in arguments.pairs}
    places |= {port.index: index for index, port in enumerate(arguments.removed, len(b.main.inputs))}
    for copy, missing, extra in (
        (first, arguments.added, results.removed),
        (second, arguments.removed, results.added),
    ):
        copy.attributes.discard(*LISTING_PORTS)
        types = [ir.Type.parse(str(port.type), copy.context) for port in missing]
        copy.main.add_inputs(types, [{NAME: port.name} for port in missing])
        copy.main.drop_outputs(*(port.index for port in extra))
    order = [*(places[index] for index in sorted(places)), *(port.index for port in arguments.added)]
    second.main.keep_inputs([*order, *sorted(set(range(len(second.main.inputs))) - set(order))])
    return first, second
