"""The step that `fit` judges: a stock model on meta tensors, with its inputs, its loss and its optimizer."""

from __future__ import annotations

import copy
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import transformers
from transformers.pytorch_utils import Conv1D

from hlopass.errors import HlopassError
from hlopass.fitting._config import explaining
from hlopass.fitting._verdict import TrainingRecipe
from hlopass.ir import Module
from hlopass.torch import export

_USUAL_TOKENS, _USUAL_SAMPLES, _USUAL_PIXELS = 2048, 160_000, 224
# Where a config names no class, the first of these that has its type gives one.
_LANGUAGE_TASKS = ("SPEECH_SEQ_2_SEQ", "SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM", "CAUSAL_LM", "IMAGE_TEXT_TO_TEXT")
_OTHER_TASKS = ("IMAGE_CLASSIFICATION", "CTC", "AUDIO_CLASSIFICATION")


class _Optimizer(NamedTuple):
    make: Callable[..., torch.optim.Optimizer]
    moments: int
    """How many arrays of a weight's size it keeps for each."""


_OPTIMIZERS = {
    "adamw": _Optimizer(torch.optim.AdamW, 2),
    "momentum": _Optimizer(functools.partial(torch.optim.SGD, momentum=0.9), 1),
    "sgd": _Optimizer(torch.optim.SGD, 0),
}


class TrainingStep:
    """A model that is built once, and whose step is exported for any batch and length."""

    def __init__(self, config: transformers.PretrainedConfig, recipe: TrainingRecipe) -> None:
        self._config, self.recipe = copy.deepcopy(config), recipe
        self._dtype = getattr(torch, recipe.dtype)
        with explaining("transformers cannot build a model from the config"), torch.device("meta"):
            _make_each_step_alike(self._config)
            model_class = _model_class(self._config)
            self.model = model_class(self._config).to(self._dtype).train()
            if recipe.lora:
                _add_adapters(self.model, recipe.lora)
        self._trained = [weight for weight in self.model.parameters() if weight.requires_grad]
        self._predicts_tokens = model_class in _classes_for(self._config, _LANGUAGE_TASKS)

    @property
    def parameter_counts(self) -> tuple[int, int]:
        """The number of all parameters, and of those that are trained."""
        return sum(map(torch.numel, self.model.parameters())), sum(map(torch.numel, self._trained))

    @property
    def state_bytes(self) -> dict[str, int]:
        """What the step holds however small its batch is. Clipping waits for all the gradients."""
        trained = sum(weight.nbytes for weight in self._trained)
        return {
            "weights": sum(weight.nbytes for weight in self.model.parameters()),
            "optimizer state": _OPTIMIZERS[self.recipe.optimizer].moments * trained,
            "gradients": trained,
        }

    @property
    def can_be_adapted(self) -> bool:
        """Whether LoRA would have a layer to adapt."""
        return bool(_linear_layers(self.model))

    @property
    def most_positions(self) -> int | None:
        """The longest text that the config provides for, if it says."""
        text = self._config.get_text_config(decoder=True)
        names = ("max_target_positions", "max_position_embeddings", "n_positions")
        counts = (getattr(text, name, None) for name in names)
        return next((count for count in counts if isinstance(count, int) and count > 0), None)

    @property
    def longest_text(self) -> int | None:
        """The tokens that a learned table of positions has rows for. Without one, any length can be run.

        RoBERTa's positions start after its padding's row.
        """
        for name, table in self.model.named_modules():
            if isinstance(table, torch.nn.Embedding) and re.search(r"(pos\w*|wpe)$", name):
                rows = table.num_embeddings - getattr(table, "offset", 0)
                if rows == self.most_positions:
                    return int(rows if table.padding_idx is None else rows - table.padding_idx - 1)
        return None

    @property
    def usual_length(self) -> int | None:
        """The tokens or the audio samples of an example. It is None if the config fixes an example's size."""
        if self._takes_samples:
            return _USUAL_SAMPLES
        if self.model.main_input_name != "input_ids" and not self._config.is_encoder_decoder:
            return None
        positions = min(_USUAL_TOKENS, self.longest_text or self.most_positions or _USUAL_TOKENS)
        return positions // 8 * 8 or positions

    @property
    def unit(self) -> str:
        """What the length counts."""
        return "samples" if self._takes_samples else "tokens"

    @property
    def leaves_out_other_media(self) -> bool:
        """Whether the model could also take images or audio, and is given text alone."""
        is_multimodal = any(getattr(self._config, name, None) for name in ("vision_config", "audio_config"))
        return is_multimodal and self._predicts_tokens and self.model.main_input_name == "input_ids"

    @property
    def _takes_samples(self) -> bool:
        return self.model.main_input_name == "input_values" and not hasattr(self._config, "num_mel_bins")

    def export(self, batch: int, length: int | None, platform: str) -> Module:
        """Return the whole step: the forward and the backward pass, clipping and the update."""
        model, optimizer = self.model, _OPTIMIZERS[self.recipe.optimizer].make(self._trained, lr=1e-4)

        def step(batch: dict[str, torch.Tensor]) -> torch.Tensor:
            first = model(**batch, return_dict=True)[0]
            # Any other head's own loss is small beside the model, so one stands in for them all.
            loss = first if self._predicts_tokens else first.float().square().mean()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(self._trained, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            return loss

        with explaining(f"a training step of {type(model).__name__} cannot be exported"):
            inputs = self._inputs(batch, length or 0)
            return export(step, (inputs,), state=(model, optimizer), platform=platform)

    def _inputs(self, batch: int, length: int) -> dict[str, torch.Tensor]:
        names = [self.model.main_input_name]
        if self._predicts_tokens:
            names.append("labels")
        elif getattr(self._config, "vision_config", None):  # It has a tower for each medium, as CLIP has.
            names = ["input_ids", "pixel_values"]
        if self._config.is_encoder_decoder:
            names.append("decoder_input_ids")
        shapes = {name: self._example_shape(name, length) for name in names}
        dtypes = {name: torch.long if name.endswith(("ids", "labels")) else self._dtype for name in names}
        return {name: torch.zeros(batch, *shapes[name], dtype=dtypes[name], device="meta") for name in names}

    def _example_shape(self, name: str, length: int) -> tuple[int, ...]:
        config = self._config
        if name.endswith(("input_ids", "labels")) or self._takes_samples:
            return (length,)
        if name == "pixel_values":
            vision = getattr(config, "vision_config", None) or getattr(config, "encoder", None) or config
            size = getattr(vision, "image_size", None) or _USUAL_PIXELS
            frames = [vision.num_frames] if hasattr(vision, "num_frames") else []
            sides = (size, size) if isinstance(size, int) else size
            return *frames, getattr(vision, "num_channels", 3), *sides
        if name == "input_features" and hasattr(config, "num_mel_bins"):
            return config.num_mel_bins, 2 * config.max_source_positions
        if name == "input_values":
            return config.max_length, config.num_mel_bins
        raise HlopassError(
            f"{type(self.model).__name__} takes '{name}', whose shape its config does not give",
            notes=["export a step of it with hlopass.torch.export, and ask `hlopass estimate`"],
        )


def _make_each_step_alike(config: transformers.PretrainedConfig) -> None:
    """Switch off the cache, and what draws on the host which layers run or which frames are masked."""
    for part in (config, config.get_text_config()):
        part.use_cache = False
    for name, value in vars(config).items():
        if isinstance(value, transformers.PretrainedConfig):
            _make_each_step_alike(value)
        elif name.endswith("layerdrop") or name == "apply_spec_augment":
            setattr(config, name, type(value)())


def _model_class(config: transformers.PretrainedConfig) -> Any:
    """Return the class that the config names if `transformers` has it, or else the usual one of its type."""
    for name in config.architectures or ():
        if name.endswith("ForSequenceClassification"):  # Its tiny head may look for a token in the data.
            return transformers.MODEL_MAPPING[type(config)]
        named = getattr(transformers, name, None)
        if isinstance(named, type) and getattr(named, "config_class", None) is type(config):
            return named
    if usual := _classes_for(config, (*_LANGUAGE_TASKS, *_OTHER_TASKS)):
        return usual[0]
    return transformers.MODEL_MAPPING[type(config)]


def _classes_for(config: transformers.PretrainedConfig, tasks: Sequence[str]) -> list[Any]:
    mappings = (getattr(transformers, f"MODEL_FOR_{task}_MAPPING") for task in tasks)
    found = [mapping[type(config)] for mapping in mappings if type(config) in mapping]
    return [one for classes in found for one in (classes if isinstance(classes, tuple) else [classes])]


def _linear_layers(model: transformers.PreTrainedModel) -> list[torch.nn.Module]:
    head, kinds = model.get_output_embeddings(), (torch.nn.Linear, Conv1D)
    return [layer for layer in model.modules() if isinstance(layer, kinds) and layer is not head]


def _add_adapters(model: transformers.PreTrainedModel, rank: int) -> None:
    """Freeze the model, and adapt each linear layer but the head, in float32. So does PEFT's `all-linear`."""

    def adapt(layer: torch.nn.Module, inputs: tuple[torch.Tensor, ...], output: torch.Tensor) -> torch.Tensor:
        return output + (inputs[0].float() @ layer.lora_a @ layer.lora_b).to(output.dtype)

    if not (layers := _linear_layers(model.requires_grad_(False))):
        raise HlopassError(f"{type(model).__name__} has no linear layer for LoRA to adapt")
    for layer in layers:
        width_in, width_out = layer.weight.shape if isinstance(layer, Conv1D) else layer.weight.shape[::-1]
        layer.lora_a = torch.nn.Parameter(torch.empty(width_in, rank))
        layer.lora_b = torch.nn.Parameter(torch.empty(rank, width_out))
        layer.register_forward_hook(adapt)
