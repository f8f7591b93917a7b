"""The few strategies for a pod that are worth the compiler's time."""

from __future__ import annotations

from dataclasses import replace

from hlopass.passes.auto_shard._outline import Outline
from hlopass.passes.auto_shard._pricing import Pricing
from hlopass.passes.auto_shard._strategy import Strategy, Use
from hlopass.targets import Chip

_LENGTH = 4
_MOST_MICRO_BATCHES = 256
# One that is slower than the best by more than this could not win through an error of the model.
_HOPELESS = 2
# The model of memory is rough, so one that needs more than this share of the memory may turn out not to fit.
_SAFE_SHARE = 0.5


def shortlist(
    outline: Outline, chip: Chip, device_count: int, *, micro_batches: bool = True
) -> list[Strategy]:
    """Return the fastest by the model, each with the number of micro-batches that is best for it.

    If all are tight on memory, the last gives way to the one that needs the least.
    """
    pricing, most = Pricing(outline, chip, chip.memory), _MOST_MICRO_BATCHES if micro_batches else 1
    counts = [each for each in range(1, most + 1) if outline.batch % each == 0]
    variants = (
        replace(strategy, micro_batches=count)
        for strategy in Strategy.all_of(device_count)
        for count in counts
    )
    prices = {each: pricing(each) for each in variants if each.suits(outline)}
    by_mesh = {each.mesh: each for each in sorted(prices, key=prices.__getitem__, reverse=True)}
    ranked = sorted(by_mesh.values(), key=prices.__getitem__)
    best = prices[ranked[0]]
    hopeful = [each for each in ranked if prices[each].seconds <= _HOPELESS * best.seconds]
    chosen = _varied(hopeful)[:_LENGTH]
    if all(prices[each].least_bytes > _SAFE_SHARE * chip.memory for each in chosen):
        chosen[_LENGTH - 1 :] = [min(prices, key=lambda each: prices[each].least_bytes)]
    return list(dict.fromkeys(chosen))


def _varied(ranked: list[Strategy]) -> list[Strategy]:
    """The model errs alike for strategies that split a layer's work alike, so the best of each goes first."""
    leaders = {frozenset(each.uses) & {Use.SEQUENCE, Use.TENSOR}: each for each in reversed(ranked)}
    return sorted(ranked, key=lambda each: each not in leaders.values())
