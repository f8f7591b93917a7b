"""Fine-tunes the pretrained DistilGPT2 with `transformers`' Trainer. It knows nothing of hlopass.

    python examples/finetuning/distilgpt2.py [MODEL]
    hlopass launch --pad --mesh x=2,y=2 examples/finetuning/distilgpt2.py [MODEL]

Both print the same losses. MODEL is a name on the Hugging Face hub, or a folder. It needs PyTorch,
`transformers` and `accelerate`.
"""

import sys
import tempfile

import transformers

NAME = sys.argv[1] if sys.argv[1:] else "distilbert/distilgpt2"
TEXTS = [
    "A compiler pass keeps the meaning of a program, or it stops with an error.",
    "Each chip holds one tile of every weight.",
    "The backward pass computes each layer again from its input.",
    "A mask is structure, and is never built.",
    "A step is whole or not at all.",
    "The state stays on the devices until something reads it.",
    "Batches of many lengths are padded to a few.",
    "A number that changes becomes an input of the program.",
]

# Dropout is off, so that two runs can agree.
model = transformers.AutoModelForCausalLM.from_pretrained(
    NAME, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0
)
tokenizer = transformers.AutoTokenizer.from_pretrained(NAME, pad_token="<|endoftext|>")
with tempfile.TemporaryDirectory() as folder:
    arguments = transformers.TrainingArguments(
        folder, per_device_train_batch_size=4, num_train_epochs=3, logging_steps=1, save_strategy="no"
    )
    transformers.Trainer(
        model,
        arguments,
        data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
        train_dataset=[tokenizer(text) for text in TEXTS],
    ).train()
