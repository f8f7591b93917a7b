"""The canonical graph and hash of a whole module."""

from __future__ import annotations

from collections.abc import Sequence

from hlopass.analysis import Calls, GraphBuilder, Label, Labels, Node, PartialSums, Survey, text_field
from hlopass.errors import HlopassError
from hlopass.ir import Module, require_module
from hlopass.sharding import Style

HASH_SCHEME = 1
"""It is the first two digits of every hash. Within a scheme, only a hash that was wrong ever changes."""

# Inlining is what makes a call equal to its body, but it is exponential on some call graphs.
_INLINING_FLOOR = 100_000
_INLINING_FACTOR = 16


def canonical_hash(module: Module) -> str:
    """64 hex digits that are equal for modules that are the same program, however they are written."""
    require_module(module)
    return hash_of(canonical_graph(Survey(module)))


def hash_of(graph: Node) -> str:
    return f"{HASH_SCHEME:02x}{graph.digest[:31].hex()}"


def canonical_graph(survey: Survey) -> Node:
    module = _with_regions(survey)
    with module.scope():
        labels, calls = Labels(module), Calls(module, survey.index if module is survey.module else None)
        order = [function.symbol for function in calls.bottom_up()]
        entry = module.entry
        roots = [entry.symbol] if entry else []
        reached = calls.reachable(roots)
        others = [
            name for name in order if name not in reached and (calls.functions[name].is_public or not entry)
        ]
        live = calls.reachable([*roots, *others])

        partial_sums = PartialSums(module, survey if module is survey.module else None)
        builder = GraphBuilder(calls.functions.values(), labels, partial_sums, calls.index)
        builder.inlines_calls = _can_inline(
            builder, [name for name in order if name in live], [*roots, *others]
        )
        parts = [builder.function(name) for name in roots]
        unordered = [Node(Label("public function", {}), [builder.function(name)]) for name in others]
        for nested in module.nested_modules:  # Its name is what binds it to call sites.
            label = Label("nested module", {"name": text_field(nested.name)})
            unordered.append(Node(label, [canonical_graph(Survey(nested))], nested.op))
        for op in module.body.operations:
            if op.operation.name not in ("func.func", "sdy.mesh", "builtin.module"):
                unordered.append(Node(Label("other", {"text": text_field(op)}), ()))
        parts += sorted(unordered, key=lambda node: node.digest)
        return Node(labels.of_module(survey.device_count), parts, module.op)


def _with_regions(survey: Survey) -> Module:
    """Return the module, or a copy whose manual regions, groups and carried shardings are native Shardy."""
    if not (
        survey.manual_markers
        or survey.carriers
        or any(sharding.group is not None for sharding in survey.shardings)
    ):
        return survey.module
    from hlopass.transforms import normalize_shardings

    copy = survey.module.copy()
    try:
        normalize_shardings(copy, Style.SHARDY)
    except HlopassError:  # Then the markers count as the custom calls that they are.
        return survey.module
    return copy


def _can_inline(builder: GraphBuilder, bottom_up: Sequence[str], roots: Sequence[str]) -> bool:
    expanded: dict[str, int] = {}
    hashed_alone = set(roots)
    for symbol in bottom_up:
        listing = builder.listing(symbol)
        expanded[symbol] = len(listing.labels)
        for label in (listed for listed in listing.labels if listed.symbols):
            if builder.is_plain_call(label):
                expanded[symbol] += expanded[label.symbols[0]]
            else:
                hashed_alone.update(label.symbols)
    written = sum(len(builder.listing(symbol).labels) for symbol in bottom_up)
    inlined = sum(expanded[symbol] for symbol in hashed_alone)
    return inlined <= max(_INLINING_FLOOR, _INLINING_FACTOR * written)
