import torch

import hlopass


class Step(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(4, 4, bias=False) for _ in range(2))

    def forward(self, x):
        for layer in self.layers:
            x = torch.tanh(layer(x))
        return torch.autograd.grad(x.sum(), self.layers[0].weight)


def test_ops_keep_their_line_and_module_through_passes_and_saving(tmp_path):
    module = hlopass.torch.export(Step(), (torch.ones(3, 4),))
    hlopass.run(module, "bridge,simplify").save(tmp_path / "out.mlirbc")
    dots = hlopass.load(tmp_path / "out.mlirbc").find("stablehlo.dot_general")
    assert sorted(op.scope for op in dots) == ["layers.0", "layers.0", "layers.1", "layers.1"]
    assert {(op.location.file, op.location.line) for op in dots} == {(__file__, 13)}
    assert hlopass.canonical_hash(hlopass.parse(module.text())) == hlopass.canonical_hash(module)


def test_a_python_number_has_the_line_that_uses_it():
    def exported(eps):
        def function(x):
            return torch.rsqrt(x + eps)

        return hlopass.torch.export(function, (torch.ones(4),))

    [difference] = hlopass.diff(exported(1e-5), exported(1e-6))
    assert difference.location_a[:2] == (__file__, exported.__code__.co_firstlineno + 2)
