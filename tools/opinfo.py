"""Runs PyTorch's own samples of its operators through `hlopass.torch.jit`, and compares with eager PyTorch.

    python tools/opinfo.py [--dtype bfloat16] [--gradients] [--samples N] [--operators N] [NAME...]

An operator is *compiled* if all its samples agree and no op of theirs is left to PyTorch, and *right* if they
agree otherwise. It is *refused* if any raises a `HlopassError` and the others agree, and *wrong* if any
differs or raises anything else. The exit status is 1 if one is wrong. Where the values are random or
undefined, only the shapes and dtypes are compared.
"""

import argparse
import collections
import logging
import random
import re
import sys
import warnings
from typing import NamedTuple
from unittest import mock

import torch
from torch.utils import _pytree as pytree

import hlopass

COMPILED, RIGHT, REFUSED, WRONG = "compiled", "right", "refused", "wrong"
TOLERANCES = {torch.bfloat16: 2e-2, torch.float16: 4e-3}
UNDEFINED = re.compile(r"(new_)?empty(_like|_permuted|_strided)?$")


CUTS = []
"""The warnings of the last call about ops that ran in PyTorch."""
logging.getLogger("hlopass.compiles").setLevel(logging.ERROR)
logging.getLogger("hlopass.torch").addFilter(lambda record: CUTS.append(record.getMessage()))


class Verdict(NamedTuple):
    kind: str
    reason: str = ""


def operators(dtype, *, gradients=False):
    """Return the operators that PyTorch runs on a CPU in this dtype, by their names."""
    from torch.testing._internal.common_methods_invocations import op_db

    return {
        each.full_name: each
        for each in op_db
        if dtype in (each.supported_backward_dtypes("cpu") if gradients else each.supported_dtypes("cpu"))
        and (each.supports_autograd or not gradients)
    }


class Case:
    """A sample as a function of its tensors."""

    def __init__(self, operator, sample, has_gradients):
        self.operator, self.has_gradients, self.summary = operator, has_gradients, sample.summary()
        self.leaves, self.tree = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
        self.tensors = list(filter(torch.is_tensor, self.leaves))
        self.has_ties = (
            operator.name in ("kthvalue", "topk") and len(sample.input.unique()) < sample.input.numel()
        )
        before = torch.get_rng_state()
        self.expected = self.eagerly(self.tensors)
        self.is_random = not torch.equal(before, torch.get_rng_state())

    def eagerly(self, tensors):
        return self([each.detach().clone().requires_grad_(each.requires_grad) for each in tensors])

    def __call__(self, tensors):
        given = iter(tensors)
        first, args, kwargs = self.tree.unflatten(
            next(given) if torch.is_tensor(each) else each for each in self.leaves
        )
        with unseeded():
            results = pytree.tree_leaves(self.operator.op(first, *args, **kwargs))
        results = [
            each if torch.is_tensor(each) else torch.tensor(each) for each in results if each is not None
        ]
        results = self.defined_part([each.to_dense() for each in results])
        if not self.has_gradients:
            return results
        parts = [torch.view_as_real(each.resolve_conj()) if each.is_complex() else each for each in results]
        total = sum((each * cotangent(each)).sum() for each in parts if each.requires_grad)
        wanted = [each for each in tensors if each.requires_grad]
        gradients = torch.autograd.grad(total, wanted, allow_unused=True, materialize_grads=True)
        return [each.to_dense() for each in gradients]

    def defined_part(self, results):
        """Leave out the signs of a factorization's vectors, those beyond its rank, and the order of ties."""
        name = self.operator.name
        if name in ("svd", "linalg.svd"):
            u, values, v = results
            results = [
                u[..., : values.shape[-1]],
                values,
                (v if name == "svd" else v.mT)[..., : values.shape[-1]],
            ]
        if name in ("svd", "linalg.svd", "linalg.eigh"):
            return [each.abs() for each in results]
        return results[:1] if self.has_ties else results

    def difference(self, results):
        """Say how the results differ from eager PyTorch's, if they do."""
        types = [[(each.shape, each.dtype) for each in side] for side in (results, self.expected)]
        if types[0] != types[1]:
            return f"{types[0]} for {types[1]}"
        if self.is_random or UNDEFINED.match(self.operator.name):
            return None
        tolerance = max([2e-4, *(TOLERANCES.get(each.dtype, 0) for each in (*self.tensors, *results))])
        found = mismatch(results, self.expected, tolerance)
        # Eager PyTorch rounds too, so being close to its result in float64 is as good.
        if found and (exact := self.in_float64()) and not mismatch(results, exact, tolerance):
            return None
        return found

    def in_float64(self):
        try:
            return self.eagerly(
                [each.double() if each.is_floating_point() else each for each in self.tensors]
            )
        except (RuntimeError, TypeError):
            return None


def unseeded():
    """The wrapper of a random operator seeds the generator and restores it, which hides that it draws."""
    return mock.patch.multiple(torch, manual_seed=lambda seed: None, set_rng_state=lambda state: None)


def cotangent(like):
    return (torch.arange(like.numel()).remainder(7) / 4 - 0.625).view(like.shape).to(like.dtype)


def mismatch(results, expected, tolerance):
    for found, wanted in zip(results, expected):
        is_exact = not (wanted.is_floating_point() or wanted.is_complex())
        largest = (
            0 if is_exact or not wanted.numel() else float(wanted.detach().abs().nan_to_num(0, 0, 0).max())
        )
        try:
            torch.testing.assert_close(
                found,
                wanted.to(found.dtype),
                rtol=0 if is_exact else tolerance,
                atol=0 if is_exact else tolerance * min(max(largest, 1), 100) / 2,
                equal_nan=True,
                check_stride=False,
            )
        except AssertionError as error:
            return " ".join(str(error).split())
    return None


def cases_of(operator, dtype, has_gradients, count):
    torch.manual_seed(0)
    samples = list(operator.sample_inputs("cpu", dtype, requires_grad=has_gradients))
    for sample in random.Random(operator.full_name).sample(samples, min(count, len(samples))):
        try:
            yield Case(operator, sample, has_gradients)
        except Exception:  # Eager PyTorch cannot run it, or it has no gradient.
            continue


def judge(cases):
    """All cases are compiled as one program. Only if that is refused does each get its own."""
    try:
        step = hlopass.torch.jit(
            lambda tensors: [case(own) for case, own in zip(cases, tensors)], cache=False
        )
        CUTS.clear()
        results = step(
            [
                [each.detach().clone().requires_grad_(each.requires_grad) for each in case.tensors]
                for case in cases
            ]
        )
    except hlopass.HlopassError as error:
        apart = [judge([case]) for case in cases] if len(cases) > 1 else []
        return next((each for each in apart if each.kind == WRONG), Verdict(REFUSED, error.message))
    except Exception as error:
        return Verdict(WRONG, f"raised {error!r}")
    for case, found in zip(cases, results):
        if difference := case.difference(found):
            return Verdict(WRONG, f"{difference} on {case.summary}")
    return Verdict(RIGHT, CUTS[0].partition("warning: ")[2]) if CUTS else Verdict(COMPILED)


def verdicts(dtype, *, gradients=False, samples=8, count=None, names=()):
    """Yield each operator's name and verdict. `count` takes a seeded choice of the operators."""
    known = operators(dtype, gradients=gradients)
    chosen = names or (
        sorted(random.Random(f"{dtype} {gradients}").sample(sorted(known), count)) if count else known
    )
    for name in chosen:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            cases = list(cases_of(known[name], dtype, gradients, samples))
            verdict = judge(cases) if cases else None
        if verdict:
            yield name, verdict


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", help="operators, such as nn.functional.conv2d; by default, all")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--gradients", action="store_true", help="compare the gradients, and not the results")
    parser.add_argument("--samples", type=int, default=8, help="the most to take of each operator")
    parser.add_argument("--operators", type=int, help="take only so many, by a seeded choice")
    options = parser.parse_args()
    counts = collections.Counter()
    for name, verdict in verdicts(
        getattr(torch, options.dtype),
        gradients=options.gradients,
        samples=options.samples,
        count=options.operators,
        names=options.names,
    ):
        counts[verdict.kind] += 1
        if verdict.kind != COMPILED:
            print(f"{verdict.kind:9}{name}: {verdict.reason[:400]}", flush=True)
    shares = (
        f"{counts[kind]} {kind} ({counts[kind] / counts.total():.0%})"
        for kind in (COMPILED, RIGHT, REFUSED, WRONG)
    )
    print(f"torch {torch.__version__}: of {counts.total()} operators, {', '.join(shares)}")
    return bool(counts[WRONG])


if __name__ == "__main__":
    sys.exit(main())
