"""Fine-tunes the pretrained DistilGPT2 for a few steps on eight simulated devices, beside eager PyTorch.

    python examples/finetuning/distilgpt2.py [MODEL]

MODEL is a name on the Hugging Face hub, or a folder. It needs PyTorch and `transformers`.
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import hlopass

NAME = sys.argv[1] if sys.argv[1:] else "distilbert/distilgpt2"
TEXTS = [
    "A compiler pass keeps the meaning of a program, or it stops with an error.",
    "Each chip holds one tile of every weight.",
    "The backward pass computes each layer again from its input.",
    "A mask is structure, and is never built.",
]


def training():
    """Return an ordinary training step, and its state. Dropout is off, so that two runs can agree."""
    model = AutoModelForCausalLM.from_pretrained(NAME).eval()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.25, total_iters=3)

    def train_step(ids, mask):
        loss = model(ids, attention_mask=mask, labels=ids.masked_fill(mask == 0, -100)).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        return loss.detach()

    return train_step, (model, optimizer)


tokenizer = AutoTokenizer.from_pretrained(NAME, pad_token="<|endoftext|>")
batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
(train_step, state), (eager_step, _) = training(), training()
step = hlopass.torch.jit(
    train_step,
    state=state,
    mesh={"fsdp": 2, "tp": 4},
    shardings={
        "ids": ("fsdp",),
        "mask": ("fsdp",),
        "*.c_attn.weight": ("fsdp", "tp"),
        "*.c_fc.weight": ("fsdp", "tp"),
        "*.c_proj.weight": ("tp", "fsdp"),
        "*.wte.weight": (None, ("fsdp", "tp")),
    },
)
for number in range(4):
    sharded, eager = (float(each(batch.input_ids, batch.attention_mask)) for each in (step, eager_step))
    print(f"step {number}: loss {sharded:.4f}, and {eager:.4f} in eager PyTorch")
    assert abs(sharded - eager) < 1e-2
step.sync()  # The model and the optimizer now have the trained values, ready to be saved.
