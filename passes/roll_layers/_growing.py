"""Takes into a run the per-layer ops off its main path, such as weight gradients and updates."""

from __future__ import annotations

from collections.abc import Hashable, Iterator

from hlopass.analysis import Trait, ops_with
from hlopass.ir import has_dtype
from hlopass.passes.roll_layers._batching import is_batchable
from hlopass.passes.roll_layers._graph import LayerGraph
from hlopass.passes.roll_layers._run import Column, Run

_COSTLY = {*ops_with(Trait.COSTLY), "func.call", "stablehlo.while"}


def is_costly(graph: LayerGraph, column: Column) -> bool:
    return graph.ops[column[0]].name in _COSTLY


def is_heavy(graph: LayerGraph, column: Column) -> bool:
    return is_costly(graph, column) or graph.ops[column[0]].name in ops_with(Trait.SUMMARIZING)


def grow(run: Run, *, is_chain: bool) -> None:
    core = set(run.columns)
    _add_readers(run)
    _shed_cheap_leaves(run, core, is_chain=is_chain)
    if is_chain:
        _shed_summaries(run, core)
    _add_producers(run)
    _shed_partial_sums(run, core)


def reader_columns(graph: LayerGraph, values: Column, run: Run | None = None) -> Iterator[Column]:
    """Yield each column of equal ops in which every op reads its own layer's one of these values."""
    by_layer = []
    for value in values:
        alike: dict[Hashable, list[int]] = {}
        for user in filter(graph.has_equals, run.readers_outside(value) if run else graph.users[value]):
            look: Hashable = (graph.labels[user], *map(value.__eq__, graph.inputs[user]))
            alike.setdefault(look, []).append(user)
        by_layer.append(alike)
    for look in by_layer[0]:
        yield from zip(*(alike.get(look, ()) for alike in by_layer))


def _add_readers(run: Run) -> None:
    pending = [values for values in run.inputs() if run.carried_from(values)]
    pending += [values for column in run.columns for values in run.results_of(column)]
    while pending:
        for column in reader_columns(run.graph, pending.pop(), run):
            # A column that does not already depend on the run may feed it, and adding it would make a cycle.
            if run.can_add(column) and (
                all(node in run.dependents for node in column) or _widens_safely(run, column)
            ):
                run.add(column)
                pending += run.results_of(column)


def _widens_safely(run: Run, column: Column) -> bool:
    before, run.dependents = run.dependents, run.dependents.with_those_of(column)
    if all(run.first_fault(each) is None for each in (*run.columns, column)):
        return True
    run.dependents = before
    return False


def _shed_cheap_leaves(run: Run, core: set[Column], *, is_chain: bool) -> None:
    """Take cheap ops out of the run if only later code reads them, as it does an activation's transpose.

    An optimizer's update leaves a loop too, since ops on whole stacks can do it in place. A scalar, such as
    the norm of a gradient, is as cheap to stack as anything.
    """
    graph = run.graph
    for column in reversed(list(run.columns)):
        users = _users(run, column)
        may_leave = graph.terminator not in users or (is_chain and is_batchable(graph, column))
        is_leaf = run.members.isdisjoint(users) and may_leave
        is_scalar = not any(has_dtype(type) and type.shape for type in graph.ops[column[0]].result_types)
        if (
            is_leaf
            and column not in core
            and not is_heavy(graph, column)
            and graph.partial_sums.isdisjoint(graph.inputs[column[0]])
            and (graph.terminator in users or not is_scalar)
        ):
            run.remove(column)


def _shed_summaries(run: Run, core: set[Column]) -> None:
    """Take ops out of the run if they read only values that are stacked anyway, as a gradient's norm does.

    In the loop, they would cost a collective in each layer.
    """
    graph, derived = run.graph, set[Column]()
    summaries = []

    def is_at_hand(values: Column) -> bool:
        return (
            values in derived
            or len(set(values)) == 1
            or (run.is_computed(values) and all(map(run.readers_outside, values)))
        )

    for column in sorted(run.columns.keys() - core):
        if is_batchable(graph, column) and all(map(is_at_hand, run.inputs_of(column))):
            summaries.append(column)
            derived.update(run.results_of(column))
    for column in reversed(summaries):
        if run.members.isdisjoint(_users(run, column)):
            run.remove(column)


def _shed_partial_sums(run: Run, core: set[Column]) -> None:
    """An unreduced value that is not summed in its own layer cannot be stacked, so its producer leaves."""
    for column in sorted(run.columns.keys() - core, reverse=True):
        if run.splits_partial_sums(column) and run.members.isdisjoint(_users(run, column)):
            run.remove(column)


def _users(run: Run, column: Column) -> set[int]:
    return {user for values in run.results_of(column) for value in values for user in run.graph.users[value]}


def _add_producers(run: Run) -> None:
    """Add the producers of the run's inputs, if only the run and the function's results read them."""
    graph, pending = run.graph, run.inputs()
    while pending:
        values = pending.pop()
        column = tuple(graph.producers[value] for value in values)
        if not (run.is_from_outside(values) and run.can_add(column) and column[0] not in graph.sources):
            continue
        if all(_is_read_only_in_step(run, results) for results in run.results_of(column)):
            run.add(column)
            run.dependents.add_feeders(column)
            pending += run.inputs_of(column)


def _is_read_only_in_step(run: Run, values: Column) -> bool:
    graph, own = run.graph, set(values)
    if any(user != graph.terminator for value in values for user in run.readers_outside(value)):
        return False
    readers = {run.column_of[user] for value in values for user in graph.users[value] if user in run.members}
    return all(read == values or own.isdisjoint(read) for column in readers for read in run.inputs_of(column))
