"""Stock models that are exported for a GPU get cuDNN, and keep the results of eager PyTorch."""

import copy

import numpy as np
import pytest

import hlopass
from cudnn_reference import calls_to_cudnn, with_reference_for_cudnn

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

LENGTH = 128
PLACES = np.arange(LENGTH)
SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "num_hidden_layers": 1}
DECODER = {"num_key_value_heads": 2, "head_dim": 16, "use_cache": False}
PADDINGS = [(PLACES < 90, PLACES >= 40), (PLACES >= 0, PLACES % 50 < 40)]
POSITIONS = [(PLACES % 50, PLACES), (PLACES % 3, PLACES * (PLACES < 100))]
# Each has its architecture, its settings, and the values to try for one more input.
MODELS = {
    "plain": ("llama", DECODER, {}),
    "padded": ("qwen3", DECODER, {"attention_mask": PADDINGS}),
    "packed, with a window": ("mistral", DECODER | {"sliding_window": 20}, {"position_ids": POSITIONS}),
    "an encoder": ("bert", {}, {"attention_mask": PADDINGS}),
}


@pytest.mark.transformers
@pytest.mark.parametrize("name", MODELS)
def test_outputs_and_gradients_are_those_of_eager_pytorch(name):
    architecture, settings, inputs = MODELS[name]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        architecture, **SIZES, **settings, vocab_size=8, initializer_range=0.2
    )
    model = transformers.AutoModel.from_config(config).half().eval()
    wide, embeddings = copy.deepcopy(model).float(), torch.randn(2, LENGTH, 64).half()

    def step(model, embeddings, *more):
        embeddings = embeddings.detach().requires_grad_()
        output = model(inputs_embeds=embeddings, **dict(zip(inputs, more))).last_hidden_state
        return output, *torch.autograd.grad(output, embeddings, embeddings.detach().flip(-1))

    batches = [[torch.tensor(np.array(rows)).long()] for tried in inputs.values() for rows in tried] or [[]]
    weights = dict(model.named_parameters()) | dict(model.named_buffers())

    def with_weights(weights, *arguments):
        return step(lambda **named: torch.func.functional_call(model, weights, (), named), *arguments)

    before = hlopass.torch.export(with_weights, (weights, embeddings, *batches[0]), platform="cuda")
    after = hlopass.run(before, "optimize", target="h100:1")
    assert len(calls_to_cudnn(after)) == 2
    executable = hlopass.compile(with_reference_for_cudnn(after), cache=False)
    for more in batches:
        found = executable(*(weight.detach() for weight in weights.values()), embeddings, *more)
        for ours, eager in zip(found, step(wide, embeddings.float(), *more), strict=True):
            np.testing.assert_allclose(
                np.asarray(ours, "f4"), eager.detach(), atol=0.01 * eager.abs().max().item()
            )
