"""Writes random functions of ordinary PyTorch habits: views, changes in place, reads, branches and autograd.

A `Habits` is a function and all that it closes over. Two of one seed do the same, so one can be run eagerly.
"""

import random

import numpy as np
import torch
from torch.nn import functional


def _dim(draw, x):
    return draw.randrange(x.ndim)


def _sliced(draw, x, call):
    dim = _dim(draw, x)
    length, step = draw.randint(1, x.shape[dim]), draw.choice([1, 1, 2])
    start = (draw.randrange(4) + call * draw.randrange(2)) % (x.shape[dim] - length + 1)
    return x.narrow(dim, start, length)[(slice(None),) * dim + (slice(None, None, step),)]


def _reshaped(draw, x, call):
    rows = draw.choice([each for each in range(1, x.numel() + 1) if x.numel() % each == 0])
    return x.reshape(rows, -1)


VIEWS = [
    _sliced,
    _sliced,
    _reshaped,
    lambda draw, x, call: x.transpose(0, -1),
    lambda draw, x, call: x.select(dim := _dim(draw, x), call % x.shape[dim]).unsqueeze(0),
    lambda draw, x, call: x.unsqueeze(0).expand(2, *x.shape)[draw.randrange(2)],
    lambda draw, x, call: x.diagonal() if x.ndim > 1 else x[None],
    lambda draw, x, call: x.contiguous(),
    lambda draw, x, call: x.detach(),
    lambda draw, x, call: x.data,
    lambda draw, x, call: x.chunk(2, -1)[-1],
    lambda draw, x, call: x.flatten(),
    lambda draw, x, call: x.view(torch.int32).view(torch.float32),
]
COMPUTATIONS = [
    lambda x, y, number: x * number + y.mean(),
    lambda x, y, number: x.sin().clamp(max=number),
    lambda x, y, number: (x.reshape(1, -1).T @ y.reshape(1, -1)[:, :3]).tanh(),
    lambda x, y, number: functional.leaky_relu(x, number),
    lambda x, y, number: torch.where(x > 0, x, number).flip(0),
    lambda x, y, number: x.unfold(-1, min(2, x.shape[-1]), 1).sum(-1),
    lambda x, y, number: torch.cat([x.flatten(), torch.tensor([number, 2.0])])[-12:],
    lambda x, y, number: x + torch.rand_like(x),
    lambda x, y, number: x * torch.tensor(number) + np.random.rand(),
    lambda x, y, number: x.flatten()[torch.arange(x.numel()).flip(0)],
    lambda x, y, number: torch.cat([x[x > 0.123].sum()[None], x.flatten().mode()[0][None]]),
    lambda x, y, number: x.clone(),
]
CHANGES = [
    lambda x, y, number: x.mul_(number),
    lambda x, y, number: x.add_(y.mean(), alpha=number),
    lambda x, y, number: x.masked_fill_(x > 0.123, -number),
    lambda x, y, number: x.copy_(x.cos()),
    lambda x, y, number: x.__setitem__(-1, number),
    lambda x, y, number: torch.mul(x.sin(), 2, out=x),
    lambda x, y, number: x.numpy().__imul__(0.5),
    lambda x, y, number: x.unsqueeze_(0).squeeze_(0),
    lambda x, y, number: torch._foreach_sub_([x], number),
]
READS = [
    lambda x: x.sum().item(),
    lambda x: float(x.flatten()[0]),
    lambda x: np.sum(x.tolist()),
    lambda x: float(str(x.flatten()[:1])[8:].partition("]")[0]),
    lambda x: float(torch.tensor([x.max(), x.min()]).sum()),
]


class Habits:
    def __init__(self, seed, length=14):
        self.seed, self.length, self.calls, self.log = seed, length, 0, []
        torch.manual_seed(seed), np.random.seed(seed)
        self.layer = torch.nn.Linear(4, 4)
        self.optimizer = random.Random(seed).choice([torch.optim.Adam, torch.optim.SGD])(
            self.layer.parameters(), 0.1
        )
        whole = torch.randn(6, 4)
        self.kept = [
            whole,
            whole[1:3],
            torch.randn(2, 3, 4).permute(2, 0, 1),
            torch.from_numpy(np.ones(5, "f4")),
        ]

    def __call__(self, given):
        draw, pool = random.Random(self.seed), [given, *self.kept]
        self.calls += 1
        for _ in range(self.length):
            own = random.Random(draw.random())  # A habit's draws must not shift those of the next.
            habit = own.choice(
                [self.view] * 4 + [self.compute, self.change] * 3 + [self.read, self.keep, self.train]
            )
            number = own.choice([0.5, 0.25 + self.calls / 8])
            habit(own, pool, own.choice(pool), own.choice(pool), number)
        return pool[-3:]

    def view(self, draw, pool, x, y, number):
        pool.append(draw.choice(VIEWS)(draw, x, self.calls))

    def compute(self, draw, pool, x, y, number):
        pool.append(draw.choice(COMPUTATIONS)(x, y, number))

    def change(self, draw, pool, x, y, number):
        draw.choice(CHANGES)(x, y, number)

    def read(self, draw, pool, x, y, number):
        self.log.append(draw.choice(READS)(x))
        if self.log[-1] > 0.123:
            y.neg_()

    def keep(self, draw, pool, x, y, number):
        self.kept[draw.randrange(len(self.kept))] = x

    def train(self, draw, pool, x, y, number):
        hidden = self.layer(x.flatten()[:1].expand(2, 4).tanh() + torch.eye(2, 4))
        hidden[0].mul_(number)
        loss = (hidden - 1).square().mean()
        if draw.random() < 0.5:
            self.log.append(loss.item())
        loss.backward()
        if self.calls % draw.choice([1, 2]) == 0:
            self.optimizer.step(), self.optimizer.zero_grad()
        pool.append(hidden.detach())

    def run(self, wrap, calls=4):
        """Return all that a caller can see after some calls, between which it does as eager code would."""
        function, draw, data, results = (
            wrap(self),
            random.Random(-self.seed),
            torch.randn(calls + 1, 3, 5),
            [],
        )
        for call in range(calls):
            results += function(data[call, :, 1:] if self.seed % 2 else data[call])
            if draw.random() < 0.4:
                draw.choice([*results, *self.kept]).add_(1)
        tensors = [data, *results, *self.kept, *(each.detach() for each in self.layer.parameters())]
        storages = [each.untyped_storage().data_ptr() for each in tensors]
        layouts = [(storages.index(storage), _strides(each)) for storage, each in zip(storages, tensors)]
        return tensors, torch.tensor(self.log, dtype=torch.float32), layouts


def _strides(tensor):
    return [stride for size, stride in zip(tensor.shape, tensor.stride()) if size > 1]
