import gc
import pickle
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader

from hlopass.torch import padded
from hlopass.torch._padding import padding_loaders

SIZES = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
    "vocab_size": 32,
}


@pytest.fixture(autouse=True, scope="module")
def no_earlier_models():
    gc.collect()


@pytest.fixture
def build():
    transformers = pytest.importorskip("transformers")

    def model(task, architecture, **options):
        config = transformers.AutoConfig.for_model(architecture, **{**SIZES, "pad_token_id": 3, **options})
        return getattr(transformers, f"AutoModelFor{task}").from_config(config).eval()

    return model


def tokens(lengths):
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    ids = torch.randint(4, 32, mask.shape, generator=torch.Generator().manual_seed(0))
    return {"input_ids": ids.masked_fill(mask == 0, 3), "attention_mask": mask}


def collate(lengths):
    batch = tokens(lengths)
    return {**batch, "labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


def pad(batch):
    return padded(dict)(batch)


@pytest.mark.parametrize(
    ("length", "wanted"),
    [(5, 64), (100, 128), (250, 256), (512, 512), (513, 1024), (1025, 1536), (1537, 2048)],
)
def test_lengths_are_few(length, wanted):
    assert {value.shape for value in padded(collate)([2, length]).values()} == {(2, wanted)}


@pytest.mark.parametrize(
    ("task", "architecture", "labels", "options"),
    [
        ("CausalLM", "llama", collate([5, 9])["labels"], {}),
        ("CausalLM", "llama", tokens([5, 9])["input_ids"], {}),
        ("CausalLM", "gpt2", collate([5, 9])["labels"], {"max_position_embeddings": 20}),
        ("MaskedLM", "roberta", collate([5, 9])["labels"], {"max_position_embeddings": 20}),
        ("TokenClassification", "bert", collate([5, 9])["labels"], {"num_labels": 32}),
        ("SequenceClassification", "llama", torch.tensor([0, 1]), {}),
        ("SequenceClassification", "bert", torch.eye(2), {}),
        ("Seq2SeqLM", "t5", collate([4, 2])["labels"], {"decoder_start_token_id": 3, "d_ff": 16}),
    ],
)
def test_the_loss_is_unchanged(build, task, architecture, labels, options):
    model, batch = build(task, architecture, **options), {**tokens([5, 9]), "labels": labels}
    longer = pad(batch)
    assert longer["input_ids"].shape[1] == options.get("max_position_embeddings", 64)
    assert (longer["labels"] != -100).sum() == (labels != -100).sum()
    torch.testing.assert_close(model(**longer).loss, model(**batch).loss)


def test_a_decoder_has_a_length_of_its_own():
    target = collate([70, 2])
    longer = pad({**tokens([5, 9]), "labels": target["labels"], "decoder_input_ids": target["input_ids"]})
    assert [value.shape[1] for value in longer.values()] == [64, 64, 128, 128]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda batch: {key: value.flip(1) for key, value in batch.items()}, "on the left"),
        (lambda batch: {**batch, "attention_mask": None}, "no attention_mask"),
        (lambda batch: {**batch, "attention_mask": batch["attention_mask"].cumsum(1)}, "more than 0 and 1"),
        (lambda _: tokens([9]), "prompt"),
        (lambda batch: {**batch, "weights": torch.ones(2, 9)}, "'weights'"),
        (lambda batch: {**batch, "word_ids": [[0] * 9] * 2}, "'word_ids'"),
        (lambda batch: {**batch, "start_positions": torch.tensor([1, 2])}, "softmax"),
        (lambda batch: {**batch, "labels": batch["labels"].clamp(min=-1)}, "do not mark"),
        (lambda batch: {**batch, "labels": batch["labels"][:, 1:]}, "shifted"),
    ],
)
def test_what_cannot_be_padded_is_left_with_one_warning(change, reason, caplog):
    collator, batch = padded(lambda batch: batch), change(collate([5, 9]))
    collator(collate([7]))
    assert collator(batch) is batch is collator(batch)
    assert caplog.text.count(reason) == 1


def test_batches_of_one_length_are_left_until_another_comes():
    collator = padded(collate)
    assert [collator([length])["labels"].shape[1] for length in (9, 9, 10, 9)] == [9, 9, 64, 64]


def test_the_tokenizer_of_a_wrapped_collator_sets_a_limit():
    def collator(lengths):
        return collate(lengths)

    collator.data_collator = SimpleNamespace(tokenizer=SimpleNamespace(model_max_length=77))
    assert padded(collator)([5, 70])["labels"].shape == (2, 77)


def test_a_pickled_collator_knows_the_limit_of_the_model(build):
    model = build("CausalLM", "gpt2", max_position_embeddings=20)
    pickled = pickle.dumps(padded(collate))
    del model
    gc.collect()
    assert pickle.loads(pickled)([5, 9])["labels"].shape == (2, 20)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("workers", [0, 1])
def test_loaders_are_padded_only_inside_the_block(workers):
    loader = DataLoader([5, 9, 70, 3], batch_size=2, collate_fn=collate, num_workers=workers)
    with padding_loaders():
        assert [batch["labels"].shape[1] for batch in loader] == [64, 128]
        assert next(iter(DataLoader(range(4), batch_size=2))).tolist() == [0, 1]
    assert [batch["labels"].shape[1] for batch in loader] == [9, 70]


def test_a_batch_without_labels_is_padded_only_by_the_wrapper():
    with padding_loaders():
        for collator, length in ((tokens, 9), (padded(tokens), 64)):
            (batch,) = DataLoader([5, 9], batch_size=2, collate_fn=collator)
            assert batch["input_ids"].shape == (2, length)


@pytest.mark.parametrize(("architecture", "pad_id"), [("llama", None), ("llama", 0), ("convbert", 3)])
def test_a_model_that_would_see_the_padding_gets_none(build, architecture, pad_id):
    model = build("SequenceClassification", architecture, pad_token_id=pad_id)
    length = pad({**tokens([5, 9]), "labels": torch.tensor([0, 1])})["input_ids"].shape[1]
    del model
    gc.collect()
    assert length == 9
