"""What a real loop needs of `jit`: values that stay on the devices, and calls that do not wait for them."""

import gc
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import hlopass
from hlopass.runtime.devices import _cards, _slots
from hlopass.torch.state import _state, memory_of
from support import ROLLED

jit = hlopass.torch.jit
X = torch.linspace(-2, 2, 32).reshape(4, 8).sin()


@pytest.fixture
def traffic(monkeypatch):
    """Lists the shapes of what crosses from the host's tensors to the devices, and back."""
    seen, send, fetch = SimpleNamespace(sent=[], fetched=[]), _slots.Slot._from_host, _cards.to_host

    def sending(slot, array):
        seen.sent += [array.shape] * (array.size > 1 and any(array.strides))
        return send(slot, array)

    def fetching(arrays):
        seen.fetched += [each.shape for each in arrays]
        return fetch(arrays)

    monkeypatch.setattr(_slots.Slot, "_from_host", sending)
    monkeypatch.setattr(_cards, "to_host", fetching)
    return seen


def training(layers=4, width=8):
    torch.manual_seed(0)
    model = nn.Sequential(*(each for _ in range(layers) for each in (nn.Linear(width, width), nn.Tanh())))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)

    def step(x, is_last=True):
        loss = model(x).square().mean()
        loss.backward()
        if is_last:
            optimizer.step()
            optimizer.zero_grad()
        return loss.detach()

    return step, (model, optimizer)


@pytest.mark.parametrize("pipeline", ["bridge", "optimize"])
def test_accumulated_gradients_never_leave_the_devices(pipeline, traffic):
    (step, state), (eager, (reference, _)) = training(), training()
    step, schedule = jit(step, state=state, pipeline=pipeline), [False, False, False, True] * 2
    losses = [step(X * count, is_last) for count, is_last in enumerate(schedule)]
    assert (traffic.fetched, traffic.sent.count((8, 8))) == ([], 4)
    assert_close(losses, [eager(X * count, is_last) for count, is_last in enumerate(schedule)])
    assert_close(state[0].state_dict(), reference.state_dict(), atol=1e-4, rtol=1e-4)


def test_functions_that_stack_differently_share_the_weights(traffic):
    (step, state), (eager, (reference, _)) = training(), training()
    step, evaluate = jit(step, state=state, pipeline=ROLLED), jit(state[0])
    assert any(each.stacked_from for each in step.compile(X).report.arguments)
    found = [function(X) for function in (step, evaluate) * 2]
    assert (traffic.fetched, traffic.sent.count((8, 8))) == ([], 4)
    assert_close(found, [function(X) for function in (eager, reference) * 2], atol=1e-4, rtol=1e-4)


def test_a_result_stays_on_the_devices_until_it_is_read(traffic):
    double, x = jit(lambda x: x * 2), X.clone()
    first = double(x)
    x.zero_()
    second = double(first)
    assert (second.shape, traffic.sent, traffic.fetched) == (X.shape, [X.shape], [])
    assert_close((first, second), (X * 2, X * 4))
    assert type(first) is torch.Tensor


@pytest.mark.parametrize(
    "read",
    [
        lambda each: torch.tensor([each, each])[0],
        lambda each: np.mean([each, each]),
        lambda each: float(f"{each:.1f}"),
        lambda each: sum([each]),
        lambda each: nn.Parameter(each).item(),
        lambda each: torch.zeros(()).add_(each),
    ],
)
def test_a_loss_reads_as_any_tensor_does(read):
    assert read(jit(lambda x: x.sum())(torch.ones(3))) == 3


def test_sync_brings_back_the_results_for_native_code():
    double = jit(lambda x: x * 2)
    result = double(X)
    double.sync()
    assert_close(torch.from_dlpack(torch.utils.dlpack.to_dlpack(result)), X * 2)


def test_an_unread_result_frees_its_array_at_once():
    result = jit(lambda x: x * 2)(X)
    array = weakref.ref(memory_of(result).contents.array)
    gc.disable()
    try:
        del result
        assert array() is None
    finally:
        gc.enable()


def test_a_result_that_is_lost_raises_and_never_shows_stray_memory():
    result = jit(lambda x: x * 2)(X)
    memory_of(result).contents.array.delete()
    with pytest.raises(hlopass.HlopassError, match="was lost in a step"):
        result.sum()
    assert result.isnan().all()


def test_the_result_of_a_call_whose_check_failed_is_refused_by_the_next_call():
    result = jit(lambda table, x: table[(x @ x).long()])(X, torch.full((2, 2), 9.0))
    with pytest.raises(IndexError):
        result.sum()
    with pytest.raises(hlopass.HlopassError, match="comes from an export or a failed call"):
        jit(lambda x: x * 2)(result)


def test_a_steady_loop_does_not_walk_the_state(monkeypatch):
    (step, state), (eager, (reference, _)) = training(), training()
    step = jit(step, state=state)
    step(X), eager(X)
    with monkeypatch.context() as patch:
        patch.delattr(_state.State, "entries")
        for each in (state[0], reference):
            each[0].weight.data[0] = 1  # Only this one is looked at again.
        assert_close(step(X), eager(X))
    for each in (state[0], reference):
        each[2].weight.requires_grad_(False)
    step(X), eager(X)
    assert_close(state[0].state_dict(), reference.state_dict(), atol=1e-4, rtol=1e-4)


def test_a_large_optimizer_state_is_filled_on_the_devices():
    (step, state), (eager, (_, reference)) = training(1, 600), training(1, 600)
    before, x = _slots._filling.cache_info(), torch.ones(2, 600)
    jit(step, state=state)(x), eager(x)
    assert sum(_slots._filling.cache_info()[:2]) - sum(before[:2]) == 2
    assert_close(state[1].state_dict()["state"], reference.state_dict()["state"])


class Cache:
    def __init__(self):
        self.count, self.layers, self.is_warm = torch.tensor(0), [SimpleNamespace(rows=None)], False

    def append(self, row):
        if not self.is_warm:
            self.layers[0].rows, self.is_warm = torch.zeros(4, 8), True
        self.layers[0].rows.index_copy_(0, self.count[None], row[None])
        self.count += 1
        return self.layers[0].rows.sum(0)


@pytest.mark.parametrize("is_passed", [False, True])
def test_an_object_may_be_state(is_passed, traffic):
    cache = Cache()

    def append(row, given=None):
        return (given or cache).append(row), cache

    step = jit(append, state=cache)
    found = [step(row, cache if is_passed else None) for row in X]
    assert (traffic.fetched, set(traffic.sent)) == ([], {(8,)})
    assert all(each is cache for _, each in found)
    assert_close(torch.stack([each for each, _ in found]), X.cumsum(0))
    assert_close((cache.count, cache.layers[0].rows), (torch.tensor(4), X))


@pytest.mark.parametrize(
    "settings",
    [{}, {"pipeline": "optimize", "memory": "least", "mesh": {"x": 2}, "shardings": {"*.weight": ("x",)}}],
)
def test_tensors_on_a_card_go_through_dlpack_and_are_not_held_twice(settings, traffic, monkeypatch):
    """The host's own tensors and devices play the parts of the card's."""
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(torch.UntypedStorage, "is_shared", lambda storage: True)
    (step, state), (eager, (reference, _)) = training(), training()
    state[0][0].bias.requires_grad_(False), reference[0].bias.requires_grad_(False)
    step = jit(step, state=state, **settings)
    losses = [step(X) for _ in range(2)]
    assert all(memory_of(each).contents.host is None for each in state[0].parameters())
    assert_close(losses, [eager(X) for _ in range(2)])
    assert_close(state[0].state_dict(), reference.state_dict(), atol=1e-4, rtol=1e-4)
    assert ({(8, 8), X.shape} & set(traffic.sent), traffic.fetched) == (set(), [])


def test_a_read_that_runs_out_of_memory_loses_nothing(monkeypatch):
    def is_full(*_):
        raise torch.OutOfMemoryError

    result = jit(lambda x: x * 2)(X)
    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(_cards, "to_torch", is_full)
        result.sum()
    assert_close(result, X * 2)
