"""Stock models on this machine's CPU: eager PyTorch and `torch.compile` against `hlopass.torch.jit`.

    python -m benchmarks.race_cpu [MODEL...]

A step is a whole AdamW step with clipping, or for `decode` one token of `generate`. Each contender runs in a
process of its own with an empty cache, and PyTorch's get its fused optimizer. Run it on a quiet machine.
"""

import json
import os
import statistics
import sys
import time

from benchmarks.measuring import once, print_table, script

TUNED, OTHERS = ("llama", "bert", "vit", "resnet", "decode"), ("convnext", "mobilenet", "t5", "whisper")
_CONTENDERS, _DTYPES = ("eager", "compile", "bridge", "optimize"), ("float32", "bfloat16")
_NEW_TOKENS, _MOST_RUNS, _ENOUGH_SECONDS = 32, 15, 6


def _model_and_batch(name):
    import torch
    import transformers as hf

    def text(*shape, words):
        ids = torch.randint(3, words, shape)
        return {"input_ids": ids, "labels": ids}

    def pictures(count, side):
        return {"pixel_values": torch.randn(count, 3, side, side), "labels": torch.randint(2, (count,))}

    def llama(layers, **options):
        sizes = {
            "hidden_size": 576,
            "intermediate_size": 1536,
            "vocab_size": 49152,
            "num_hidden_layers": layers,
        }
        heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
        return hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, **heads, tie_word_embeddings=True, **options))

    match name:
        case "llama":
            return llama(8, use_cache=False), text(2, 512, words=49152)
        case "decode":
            return llama(30), None
        case "bert":
            config = hf.BertConfig(num_hidden_layers=4, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
            mask = (torch.arange(128) < torch.linspace(72, 128, 8)[:, None]).long()
            batch = text(8, 128, words=30000) | {"attention_mask": mask, "labels": torch.randint(2, (8,))}
            return hf.BertForSequenceClassification(config), batch
        case "vit":
            config = hf.ViTConfig(
                hidden_size=384, intermediate_size=1536, num_attention_heads=6, num_hidden_layers=6
            )
            return hf.ViTForImageClassification(config), pictures(8, 224)
        case "resnet":
            config = hf.ResNetConfig(depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], layer_type="basic")
            return hf.ResNetForImageClassification(config), pictures(16, 128)
        case "convnext":
            return hf.ConvNextForImageClassification(hf.ConvNextConfig(depths=[1, 1, 2, 1])), pictures(8, 128)
        case "mobilenet":
            config = hf.MobileNetV2Config(classifier_dropout_prob=0.0)
            return hf.MobileNetV2ForImageClassification(config), pictures(8, 128)
        case "t5":
            config = hf.T5Config(num_layers=2, dropout_rate=0.0, decoder_start_token_id=0, use_cache=False)
            return hf.T5ForConditionalGeneration(config), text(4, 128, words=32000)
        case "whisper":
            config = hf.WhisperConfig(
                encoder_layers=2, decoder_layers=2, max_source_positions=500, use_cache=False
            )
            batch = {"input_features": torch.randn(2, 80, 1000), "labels": torch.randint(3, 50000, (2, 64))}
            return hf.WhisperForConditionalGeneration(config), batch
    sys.exit(f"there is no model '{name}'; the race has {', '.join(TUNED + OTHERS)}")


def _jit(function, contender, **options):
    import hlopass.torch

    return hlopass.torch.jit(function, pipeline=contender, cache=False, **options)


def training(model, batch, contender):
    import torch

    is_pytorch = contender in ("eager", "compile")
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-4, fused=is_pytorch or None)
    forward = torch.compile(model) if contender == "compile" else model

    def step(batch):
        loss = forward(**batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    run = step if is_pytorch else _jit(step, contender, state=(model, optimizer))
    return lambda: float(run(batch))


def _decoding(model, contender):
    import torch
    from transformers import StaticCache

    cache = StaticCache(model.eval().config, max_cache_len=256)
    if contender == "compile":
        model.forward = torch.compile(model.forward)
    elif contender != "eager":
        model.forward = _jit(model.forward, contender, state=(model, cache), pure=True)
    lengths = {"min_new_tokens": _NEW_TOKENS, "max_new_tokens": _NEW_TOKENS}

    def generate():
        cache.reset()
        model.generate(
            torch.arange(3, 11)[None], past_key_values=cache, do_sample=False, disable_compile=True, **lengths
        )
        return 0.0

    return generate


def _contend(name, dtype_name, contender):
    """Return the first loss, and the seconds of the first step and of a later one."""
    import torch

    torch.manual_seed(0)
    torch.compiler.config.force_disable_caches = True
    dtype, (model, batch) = getattr(torch, dtype_name), _model_and_batch(name)
    model, began = model.to(dtype), time.perf_counter()
    if batch is None:
        step = _decoding(model, contender)
    else:
        batch = {
            key: tensor.to(dtype) if tensor.is_floating_point() else tensor for key, tensor in batch.items()
        }
        step = training(model, batch, contender)
    loss, first, times = step(), time.perf_counter() - began, []
    step()
    while len(times) < 3 or (len(times) < _MOST_RUNS and sum(times) < _ENOUGH_SECONDS):
        began = time.perf_counter()
        step()
        times.append(time.perf_counter() - began)
    return {"loss": loss, "first": first, "step": statistics.median(times) / (1 if batch else _NEW_TOKENS)}


def _measured(*run):
    cost = once(script("race_cpu", "--contender", *run))
    return json.loads(cost.output.splitlines()[-1]) | {"megabytes": cost.megabytes}


def against_pytorch(scratch=None, names=TUNED):
    """The *peer* is the faster of eager PyTorch and `torch.compile`."""
    os.environ.pop("JAX_NUM_CPU_DEVICES", None)
    heads = "Over the peer", "Over `bridge`", "Memory over eager's", "First step over `torch.compile`'s"
    yield "Model", "Dtype", "Eager", "`torch.compile`", "`bridge`", "`optimize`", *heads
    for dtype in _DTYPES:
        rows = []
        for name in names:
            eager, compiled, bridge, ours = runs = [_measured(name, dtype, who) for who in _CONTENDERS]
            if not abs(ours["loss"] - eager["loss"]) <= 0.02 * abs(eager["loss"]):
                sys.exit(f"{name} has the loss {ours['loss']}, and in eager PyTorch {eager['loss']}")
            ratios = (
                ours["step"] / min(eager["step"], compiled["step"]),
                ours["step"] / bridge["step"],
                ours["megabytes"] / eager["megabytes"],
                ours["first"] / compiled["first"],
            )
            rows.append(ratios)
            yield (
                name,
                dtype,
                *(f"{run['step'] * 1e3:,.0f} ms" for run in runs),
                *map("{:.2f}".format, ratios),
            )
        means = (f"**{statistics.geometric_mean(column):.2f}**" for column in zip(*rows))
        yield "**Geometric mean**", dtype, *[""] * len(_CONTENDERS), *means


if __name__ == "__main__":
    if sys.argv[1:2] == ["--contender"]:
        print(json.dumps(_contend(*sys.argv[2:])))
    else:
        print_table(against_pytorch(names=sys.argv[1:] or TUNED))
