"""The real trainers give eager PyTorch's figures under `intercept`, with a few programs."""

import accelerate
import datasets
import lightning
import peft
import pytest
import tokenizers
import torch
import transformers
import trl
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import hlopass

QUIET = {
    "use_cpu": True,
    "report_to": "none",
    "disable_tqdm": True,
    "logging_steps": 1,
    "learning_rate": 1e-2,
}
TEXTS = [" ".join(str(row * place % 30) for place in range(5 + row * 7 % 40)) for row in range(12)]


def tokenizer():
    words = {word: number for number, word in enumerate(["<pad>", "<eos>", *map(str, range(30))])}
    table = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<pad>"))
    table.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=table, pad_token="<pad>", eos_token="<eos>")


def decoder():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.MistralConfig(num_hidden_layers=2, vocab_size=32, pad_token_id=0, **sizes)
    return transformers.MistralForCausalLM(config)


def logged(trainer):
    keys = ("loss", "grad_norm", "eval_loss", "entropy")
    return [float(row[key]) for row in trainer.state.log_history for key in keys if key in row]


def with_trainer(folder):
    words = tokenizer()
    rows = [{"input_ids": words(text).input_ids} for text in TEXTS]
    sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 4}
    arguments = transformers.TrainingArguments(folder, **QUIET, **sizes, save_steps=2, eval_strategy="epoch")
    collator = transformers.DataCollatorForLanguageModeling(words, mlm=False)
    first, resumed = (transformers.Trainer(decoder(), arguments, collator, rows, rows[:4]) for _ in range(2))
    first.train()
    resumed.train(resume_from_checkpoint=folder / "checkpoint-2")
    tokens = resumed.model.generate(torch.tensor([[3, 4, 5]]), min_new_tokens=12, max_new_tokens=12)
    return logged(first) + logged(resumed) + tokens[0].tolist()


def with_trl(folder):
    arguments = trl.SFTConfig(folder, **QUIET, bf16=False, per_device_train_batch_size=4, max_steps=4)
    rows, adapters = datasets.Dataset.from_dict({"text": TEXTS}), peft.LoraConfig(target_modules="all-linear")
    options = {"train_dataset": rows, "processing_class": tokenizer(), "peft_config": adapters}
    (trainer := trl.SFTTrainer(decoder(), arguments, **options)).train()
    return logged(trainer)


def with_accelerate(_):
    accelerator, model = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2), decoder()
    parts = model, torch.optim.AdamW(model.parameters(), 1e-2), DataLoader(torch.randint(32, (12, 8)), 2)
    (model, optimizer, loader), losses = accelerator.prepare(*parts), []
    for ids in loader:
        with accelerator.accumulate(model):
            accelerator.backward(loss := model(ids, labels=ids).loss)
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses).tolist()


def with_lightning(folder):
    class Regression(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.body, self.head = nn.Linear(8, 8), nn.Linear(8, 1)

        def training_step(self, batch):
            return nn.functional.mse_loss(self.head(self.body(batch[0]).tanh()), batch[1])

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.1)

    torch.manual_seed(0)
    model, rows = Regression(), TensorDataset(torch.randn(16, 8), torch.randn(16, 1))
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=2, default_root_dir=folder, **quiet)
    trainer.fit(model, DataLoader(rows, 4))
    return model.head.weight[0].tolist()


@pytest.mark.parametrize(
    ("script", "most_programs"), [(with_trainer, 8), (with_trl, 4), (with_accelerate, 3), (with_lightning, 2)]
)
def test_a_trainer_needs_no_glue(script, most_programs, tmp_path, counted):
    with hlopass.torch.intercept("optimize", pad=True):
        figures = script(tmp_path / "ours")
    programs, compiled_flops, eager_flops = counted()
    assert figures == pytest.approx(script(tmp_path / "eager"), rel=2e-3, abs=1e-4)
    assert programs <= most_programs
    assert compiled_flops > 20 * eager_flops
