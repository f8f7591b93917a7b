"""A jitted function does what it does eagerly, since its Python runs at each call on the caller's own tensors."""

import copy
import functools
import inspect
import logging
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention.bias import causal_lower_right
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import hlopass
from habits import Habits

jit = functools.partial(hlopass.torch.jit, cache=False)
X = torch.linspace(-2, 2, 32).reshape(4, 8).mul(7).sin()
LABELS = torch.tensor([1, 7, 0, 3])


def eagerly(function, **_):
    return function


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))


@pytest.mark.parametrize("seed", range(16))
def test_random_habits(seed):
    *found, layouts = Habits(seed).run(jit)
    *expected, eager_layouts = Habits(seed).run(eagerly)
    assert_close(found, expected, atol=1e-3, rtol=1e-3)
    assert layouts == eager_layouts


def replaced_attribute(wrap):
    cell, start = nn.GRUCell(8, 8), torch.randn(4, 8)
    cell.hidden = start
    step = wrap(lambda x: setattr(cell, "hidden", cell(x, cell.hidden).detach()))
    return [step(X) or cell.hidden for _ in range(3)], start


def table_of_weights(wrap):
    model = mlp()
    strengths = {model[0].weight: 0.5}
    wrap(
        lambda: sum(strengths.get(each, 0) * each.square().sum() for each in model.parameters()).backward()
    )()
    return [each.grad for each in model.parameters()]


def changed_activation(wrap):
    weight = torch.randn(4, requires_grad=True)
    wrap(lambda hidden: hidden.relu_())(hidden := weight * 2)
    return torch.autograd.grad(hidden.sum(), weight)


def reused_numpy_buffer(wrap):
    buffer = np.zeros(8, "f4")

    def total(x):
        shared = torch.from_numpy(buffer)
        for number in range(3):
            buffer[:] = number
            x = x + shared
        shared.add_(x[0])
        return x + float(buffer.sum())

    return wrap(total)(X)


def caught_errors(wrap):
    def lookup(x, index):
        for attempt in (
            lambda x: x @ x,
            lambda x: x[index],
            lambda x: x.long() // (index * 0)[0],
            lambda x: x[1:].add_(x[:-1]),
        ):
            try:
                return attempt(x)
            except (IndexError, RuntimeError):
                x = x + 1
        return x

    return wrap(lookup)(X, torch.tensor([4]))


def changes_before_an_error(wrap):
    total, log = torch.zeros(8), []

    def step(x):
        log.append(total.add_(x[0]) * 2)
        raise StopIteration

    with pytest.raises(StopIteration):
        wrap(step)(X)
    return total, log


def copies_and_saves(wrap):
    return wrap(
        lambda x: (copy.deepcopy(x * 2), pickle.loads(pickle.dumps(x + 1)), torch.Tensor(2, 3).fill_(1))
    )(X)


def printing(wrap):
    return list(map(ord, wrap(lambda x: f"{(y := x.requires_grad_() * 2)} {y.sum():.3f}")(X.clone())))


def subclasses(wrap):
    class Tagged(torch.Tensor):
        pass

    def attend(q, k):
        return F.scaled_dot_product_attention(q, k, k, attn_mask=causal_lower_right(2, 4))

    result = wrap(lambda x: x.sin() @ x.T)(X.as_subclass(Tagged))
    return (
        type(result) is Tagged,
        result.as_subclass(torch.Tensor),
        wrap(attend)(X[None, None, :2], X[None, None]),
    )


def dispatch_modes(wrap):
    def counting(x):
        with FlopCounterMode(display=False) as counter, torch.device("cpu"):
            y = mlp()(x).detach()
        return y, counter.get_total_flops()

    return wrap(counting)(X)


def sparse_gradients(wrap):
    table = nn.Embedding(8, 4, sparse=True)
    optimizer = torch.optim.SparseAdam(table.parameters())
    wrap(lambda: (table(LABELS).square().sum().backward(), optimizer.step()))()
    return table.weight


def packed_sequences(wrap):
    def encode(x, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(x.view(4, 2, 4), lengths + 1)
        return nn.utils.rnn.pad_packed_sequence(lstm(packed)[0])[0], x.tensor_split(lengths.flip(0))

    lstm = nn.LSTM(4, 3)
    return wrap(encode)(X, torch.tensor([3, 1]))


def control_flow_ops(wrap):
    return wrap(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x * 2,)))(X)


def nested_functions(wrap):
    inner = wrap(torch.sin)
    return wrap(lambda x: inner(x) + torch.compile(torch.cos)(x) if wrap is jit else x.sin() + x.cos())(X)


def under_transforms(wrap):
    function = wrap(lambda row: row.sin() @ row)
    return torch.func.vmap(torch.func.grad(function))(X)


def own_generator(wrap):
    noisy, generator = (
        wrap(lambda x, generator: x + torch.randn(x.shape, generator=generator)),
        torch.Generator(),
    )
    return [noisy(X, generator.manual_seed(seed)) for seed in (7, 7, 8)], F.dropout(X), wrap(F.dropout)(X)


def autocast(wrap):
    model = mlp()
    with torch.autocast("cpu", torch.bfloat16):
        return wrap(model)(X).dtype == torch.bfloat16, model(X)


def grouped_matmul(wrap):
    ends = torch.tensor([8, 8, 32], dtype=torch.int32)
    return wrap(torch._grouped_mm)(torch.randn(32, 16), torch.randn(3, 16, 16), ends)


def pure_with_a_position(wrap):
    cache = torch.zeros(4, 8)
    write = wrap(lambda row, at, scale: cache.__setitem__(at, row * scale.item()), pure=True)
    return [write(X[at], torch.tensor(at), torch.tensor(at + 1.0)) for at in range(4)], cache


def pure_whose_first_argument_is_closed_over(wrap):
    step = wrap(lambda x: x - 2 * X, pure=True)
    return [step(x) for x in (X, X, X + 1, X + 2, X + 3, X)]


def pure_with_a_reloaded_optimizer(wrap):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    step = wrap(lambda: (model(X).mean().backward(), optimizer.step(), optimizer.zero_grad()), pure=True)
    step()
    saved = copy.deepcopy(optimizer.state_dict())
    step(), step()
    held = optimizer.state_dict()
    optimizer.load_state_dict(saved)
    step()
    return model.state_dict(), held["state"]


def optimizer_that_makes_its_state_by_shape(wrap):
    class Smoothing(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for weight in self.param_groups[0]["params"]:
                mean = self.state[weight].setdefault("mean", torch.full(weight.shape[-1:], 0.5))
                weight.sub_(weight.grad * mean.mul_(0.9))

    model = mlp()
    optimizer = Smoothing(model.parameters(), {})
    step = wrap(lambda: (model(X).mean().backward(), optimizer.step()))
    return step(), step(), model.state_dict()


def weight_lent_by_dlpack(wrap):
    weight = torch.ones(64)
    borrowed, double = np.from_dlpack(weight), wrap(lambda: weight.mul_(2) + 1)
    return [torch.from_dlpack(double()) for _ in range(4)], borrowed.copy()


def module_as_a_child(wrap):
    outer = nn.Sequential(wrap(mlp()), nn.Linear(8, 1))
    outer[0].eval().scale = 2
    outer(X).sum().backward()
    gradients = {name: weight.grad for name, weight in outer.named_parameters()}
    return outer.state_dict(), gradients, outer[0].scale, outer[0][0].training, copy.deepcopy(outer)(X)


def draws_from_tensors(wrap):
    return wrap(lambda x: (x.sigmoid().bernoulli(), x.softmax(1).multinomial(2), torch.normal(x, 0.5)))(X)


def caught_factorization(wrap):
    def factor(x):
        try:
            return torch.linalg.cholesky(-x @ x.T)
        except torch.linalg.LinAlgError:
            return x

    return wrap(factor)(X)


def changed_without_an_op(wrap):
    return wrap(lambda x: (x + 1, x.apply_(abs) + 1, (x * 2).apply_(round)))(X.clone())


@pytest.mark.parametrize(
    "misuse",
    [
        lambda x: x @ x.T.double(),
        lambda x: F.cross_entropy(x, LABELS.float()),
        lambda x: x.half().masked_fill(x > 0, -1e9),
        lambda x: x.masked_scatter(x > -9, x[0]),
        lambda x: F.pad(x, (9, 9), "reflect"),
    ],
)
def test_what_a_kernel_refuses_raises(misuse):
    with pytest.raises(RuntimeError) as eager:
        misuse(X)
    with pytest.raises(eager.type):
        jit(misuse)(X).tolist()


@pytest.mark.parametrize(
    "scenario",
    [
        optimizer_that_makes_its_state_by_shape,
        pure_with_a_position,
        pure_with_a_reloaded_optimizer,
        pure_whose_first_argument_is_closed_over,
        weight_lent_by_dlpack,
        module_as_a_child,
        draws_from_tensors,
        caught_factorization,
        changed_without_an_op,
        *(replaced_attribute, table_of_weights, changed_activation, reused_numpy_buffer, caught_errors),
        *(changes_before_an_error, copies_and_saves, printing, subclasses, dispatch_modes, sparse_gradients),
        *(packed_sequences, control_flow_ops, nested_functions, under_transforms, own_generator, autocast),
        grouped_matmul,
    ],
)
def test_a_habit_gives_eager_pytorchs_result(scenario):
    found, expected = ((torch.manual_seed(0), scenario(wrap))[1] for wrap in (jit, eagerly))
    assert_close(found, expected, atol=1e-4, rtol=1e-4)


NUMBERS = {
    "a factor": lambda x, n: x / n + x.add(x, alpha=n).lerp(x, n),
    "an exponent and a bound": lambda x, n: x.abs() ** n + x.clamp(min=-n) * (x > n),
    "a filling": lambda x, n: x.masked_fill(x > 0, n) + torch.full((8,), n) + torch.tensor(n),
    "a slope": lambda x, n: F.leaky_relu(x, n) + F.softplus(x, n) + F.elu(x, n) + F.hardtanh(x, -n, n),
    "a loss's option": lambda x, n: F.cross_entropy(x, LABELS, label_smoothing=n) + F.smooth_l1_loss(x, -x, beta=n),
    "a norm's option": lambda x, n: F.layer_norm(x, [8], eps=n) + F.batch_norm(x, X[0] * 1, X[1] * 1, training=True, momentum=n),
    "an index": lambda x, n: x[int(n * 8) % 4] + x[:, int(n * 8) : int(n * 8) + 2].sum(),
    "a written index": lambda x, n: (y := x * 1, y[:, int(n * 8)].zero_())[0],
    "a position": lambda x, n: x * torch.arange(int(n * 8), int(n * 8) + 8),
    "a shift": lambda x, n: x.tril(int(n * 8)) + x.roll(int(n * 8), 1),
}  # fmt: skip


@pytest.mark.parametrize("name", NUMBERS)
def test_a_number_that_changes_costs_one_more_program(name, counted):
    def with_gradient(x, number):
        y = NUMBERS[name](x := x.detach().requires_grad_(), number)
        return y.detach(), torch.autograd.grad(y.sin().sum(), x)

    step = jit(with_gradient)
    for number in (0.125, 0.25, 0.375, 0.625, 0.75):
        assert_close(step(X, number), with_gradient(X, number), atol=1e-4, rtol=1e-4)
    assert counted().programs == 2


def test_numbers_that_were_equal_may_part():
    step = jit(lambda x, factors: [x * factor for factor in factors])
    for factors in ([1.0, 1.0], [2.0, 2.0], [3.0, 4.0], [-0.0, 0.0]):
        assert_close([1 / each for each in step(X, factors)], [1 / (X * factor) for factor in factors])


def test_a_backward_pass_after_the_call_is_compiled(counted):
    def gradients(wrap):
        stem, body, head = mlp(), mlp(), mlp()
        jitted = wrap(body)
        for _ in range(3):
            head(jitted(stem(X))).square().mean().backward()
        return [each.grad for model in (stem, body, head) for each in model.parameters()]

    assert_close(gradients(jit), gradients(eagerly))
    assert counted()[1:] == (3 * 3 * 2 * (2 * 4 * 8 * 8), 0)
    assert counted().programs <= 3


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpoints_on_both_sides_of_a_call_repeat_their_draws(is_reentrant):
    def dropped(x):
        return checkpoint(lambda x: x * (torch.rand(x.shape) > 0.5), x, use_reentrant=is_reentrant)

    x = torch.ones(20_000, requires_grad=True)
    y = dropped(jit(dropped)(dropped(x)))
    y.sum().backward()
    assert_close(x.grad, y)


@pytest.mark.parametrize("pipeline", ["bridge", "optimize"])
def test_reads_before_the_backward_pass_cost_one_forward_pass_and_keep_the_step_whole(
    pipeline, counted, tmp_path
):
    def training(wrap):
        model, log = mlp(), []
        optimizer = torch.optim.Adam(model.parameters())

        def step(x):
            loss = F.cross_entropy(logits := model(x), LABELS)
            log.extend([bool(loss.isnan()), loss.item(), (logits.argmax(1) == LABELS).float().mean().item()])
            loss.backward(), optimizer.step(), optimizer.zero_grad()

        step = wrap(step, pipeline=pipeline, dump_to=tmp_path)
        step(X), step(X)
        before = counted()
        step(X)
        return (log, model.state_dict()), [now - then for now, then in zip(counted(), before)]

    (found, cost), (expected, _) = training(jit), training(eagerly)
    assert_close(found, expected)
    product = 2 * 4 * 8 * 8
    assert cost == [0, (2 + 2 + 3) * product, 0]
    sizes = [len(hlopass.load(path).find("stablehlo.dot_general")) for path in tmp_path.glob("*.before.mlir")]
    assert set(sizes) == {2, 5}


def masked_loss(model, x):
    kept = x[:, 0] > 0
    return F.cross_entropy(model(x)[kept], LABELS.repeat(10)[kept])


def routed_loss(model, x):
    total, choices = torch.zeros_like(x), model(x).argmax(1) % 2
    for number in range(2):
        [rows] = torch.where(choices == number)
        total.index_add_(0, rows, model[2 * number](x[rows]))
    return total.square().mean()


@pytest.mark.parametrize(("loss_of", "most_programs"), [(masked_loss, 4), (routed_loss, 14)])
def test_a_length_that_depends_on_values_costs_a_few_programs(loss_of, most_programs, counted):
    def training(wrap):
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        step = wrap(lambda x: (loss_of(model, x).backward(), optimizer.step(), optimizer.zero_grad()))
        for _ in range(30):
            step(torch.randn(40, 8))
        return model.state_dict()

    assert_close(training(jit), training(eagerly), atol=1e-4, rtol=1e-4)
    assert counted().programs <= most_programs


def test_a_read_of_the_data_needs_no_program(counted):
    step = jit(lambda x, mask: mlp()(x) if (mask[:, 1:] > 0).all() else x)
    assert_close(step(X, torch.ones(4, 2)), mlp()(X))
    assert counted().programs == 1


def test_an_op_that_runs_in_pytorch_is_named_once_with_its_line(caplog):
    def function(x):
        return (x @ x.T).mode(0)[0] + x[x > 0].sum()

    step = jit(function)
    with caplog.at_level(logging.WARNING):
        for _ in range(3):
            assert_close(step(X), function(X))
    place = f"{__file__}:{function.__code__.co_firstlineno + 1}: warning: "
    assert [line.removeprefix(place).split()[0] for line in caplog.messages if "warning: " in line] == [
        "aten::mode",
        "aten::nonzero",
    ]


@pytest.mark.parametrize("source", ["data", "devices"])
@pytest.mark.parametrize("wrong", ["token", "label"])
def test_no_weight_is_trained_on_an_index_that_is_out_of_range(source, wrong):
    def training(wrap):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(8, 8), nn.Linear(8, 8))
        optimizer = torch.optim.Adam(model.parameters(), 0.1)

        @wrap
        def step(ids, labels):
            if source == "devices":
                ids, labels = ((torch.eye(4) @ each.float()[:, None])[:, 0].long() for each in (ids, labels))
            (loss := F.cross_entropy(model(ids), labels)).backward()
            optimizer.step(), optimizer.zero_grad()
            return loss.detach()

        step(LABELS, LABELS)
        with pytest.raises(IndexError):
            float(step(*((LABELS + 1, LABELS) if wrong == "token" else (LABELS, LABELS - 1))))
        step(LABELS, LABELS)
        return model.state_dict(), optimizer.state_dict()["state"]

    assert_close(training(jit), training(eagerly))


class Scaled(nn.Linear):
    @jit(pipeline="optimize")
    def forward(self, x, gain=2):
        return super().forward(x) * gain


def test_jit_decorates_a_method(counted):
    for model in (Scaled(8, 8), Scaled(8, 8)):
        assert_close(model(X), F.linear(X, model.weight, model.bias) * 2)
    assert list(inspect.signature(model.forward).parameters) == ["x", "gain"]
    assert counted().programs == 1


@pytest.mark.parametrize("is_whole", [False, True])
def test_a_jitted_module_can_be_copied(is_whole):
    model = mlp().requires_grad_(False)
    if is_whole:
        model = jit(model)
    else:
        model.forward = jit(model.forward, state=model)
    expected, twin = model(X), copy.deepcopy(model)
    next(model.parameters()).mul_(2)
    assert_close(twin(X), expected)
    assert not torch.allclose(model(X), expected)


def test_a_pure_function_skips_its_python_until_that_would_be_wrong():
    def training(wrap):
        model, calls = mlp(), []
        optimizer = torch.optim.AdamW(model.parameters(), 0.1)

        def step(x):
            calls.append(None)
            (loss := model(x).square().mean()).backward()
            optimizer.step(), optimizer.zero_grad()
            return {"loss": loss.detach(), "rows": (x * 2)[1:]}

        step, results = wrap(step, pure=True), []
        for number, x in enumerate([X, -X, X / 2, X, X, X[:2], X[2:], X[:2]]):
            optimizer.param_groups[0]["lr"] = 0.1 if number < 3 else 0.01
            model[0].bias.data.add_(1) if number == 7 else None
            results.append(step(x))
        return (results, model.state_dict()), len(calls)

    (found, count), (expected, _) = training(jit), training(eagerly)
    assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert count == 4


@pytest.mark.parametrize(
    "new_data",
    [
        lambda model: torch.ones(8, 8),
        lambda model: model[0].weight.data.t(),
        lambda model: model[0].weight.data[:1].expand(8, 8),
        lambda model: model[1].weight.data,
    ],
    ids=["an average", "transposed", "expanded", "tied"],
)
def test_a_pure_function_follows_a_weight_whose_data_is_set_and_put_back(new_data):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)).requires_grad_(False)
    x, twin = torch.randn(2, 8), copy.deepcopy(model)
    forward = hlopass.torch.jit(model.forward, state=model, pure=True, cache=False)
    for _ in range(3):
        torch.testing.assert_close(forward(x), twin(x))
    backups = [own[0].weight.data for own in (model, twin)]
    for contents in ([new_data(model), new_data(twin)], backups):
        model[0].weight.data, twin[0].weight.data = contents
        for _ in range(2):
            torch.testing.assert_close(forward(x), twin(x))


def test_a_pure_function_keeps_a_program_for_each_of_a_few_shapes():
    calls, total = [], torch.zeros(8)
    step = jit(lambda x: calls.append(None) or total.add_(x.sum(0)) * 2, pure=True)
    batches = [X[:rows] + turn for turn in range(4) for rows in (1, 3)]
    assert_close([step(x) for x in batches][-1], 2 * torch.cat(batches).sum(0))
    assert len(calls) == 4  # The second call of a shape shows that its argument is not closed over.


@pytest.mark.parametrize(
    "function",
    [lambda x, _: x * x.sum().item(), lambda x, kept: kept.append(x + 1) or x * len(kept)],
    ids=["read", "kept"],
)
def test_a_pure_function_whose_program_is_not_all_of_it_runs_its_python(function):
    ours, theirs = [], []
    step = jit(lambda x: function(x, ours), pure=True)
    assert_close([step(x) for x in X], [function(x, theirs) for x in X])
