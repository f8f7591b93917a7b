"""`hlopass fit`, on small configs and with the real compilers."""

import json
import sys

import pytest

import hlopass
from support import cli

pytestmark = pytest.mark.transformers

SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "num_hidden_layers": 2}
DECODER = {"model_type": "llama", "vocab_size": 512, "num_key_value_heads": 2, **SIZES}
FAMILIES = {
    "MixtralForCausalLM": DECODER | {"model_type": "mixtral", "num_local_experts": 4},
    "BertForMaskedLM": {"model_type": "bert", "vocab_size": 512, **SIZES},
    "BertModel": {"model_type": "bert", "architectures": ["BertForSequenceClassification"], **SIZES},
    "T5ForConditionalGeneration": {"model_type": "t5", "num_layers": 1, "d_model": 64, "d_ff": 64},
    "ViTForImageClassification": {"model_type": "vit", "image_size": 32, **SIZES},
    "WhisperForConditionalGeneration": {"model_type": "whisper", "encoder_layers": 1, "decoder_layers": 1},
}


@pytest.fixture
def config(tmp_path):
    def write(settings, prefix=b""):
        text = settings if isinstance(settings, str) else json.dumps(settings)
        (tmp_path / "config.json").write_bytes(prefix + text.encode())
        return tmp_path

    return write


def step_of(folder, lora=None):
    from hlopass.fitting import TrainingRecipe
    from hlopass.fitting._config import read_config
    from hlopass.fitting._training_step import TrainingStep

    return TrainingStep(
        read_config(str(folder), may_dequantize=True).settings, TrainingRecipe("float32", "adamw", lora)
    )


def test_the_largest_batch_fits_after_optimize_and_the_next_does_not(config):
    folder = config(DECODER, prefix=b"\xef\xbb\xbf")
    outcome = cli(
        "fit", folder, "--target", "cpu", "--length", 64, "--dtype", "float32", "--memory", "6M", "--json"
    )
    found = json.loads(outcome.out)
    assert (outcome.status, found["fits"], found["too_large_batch"]) == (0, True, found["batch"] + 1)
    assert found["step_seconds"] > 0 and found["by_category"]["weights"] >= 4 * found["parameters"]
    step = step_of(folder)
    fitting = hlopass.run(step.export(found["batch"], 64, "cpu"), "optimize", target="cpu", memory="6M")
    assert hlopass.estimate(fitting, "cpu").peak_bytes == found["peak_bytes"]
    with pytest.raises(hlopass.DoesNotFitError):
        hlopass.run(step.export(found["batch"] + 1, 64, "cpu"), "optimize", target="cpu", memory="6M")


def test_what_is_proposed_for_a_model_that_does_not_fit_does_fit(config):
    folder, options = (
        config(DECODER | {"vocab_size": 8192}),
        {"dtype": "float32", "memory": "12M", "length": 16},
    )
    found = hlopass.fit(folder, "cpu", **options)
    assert (found.fits, found.batch, found.is_compiled, found.command) == (False, 0, False, None)
    assert found.peak_bytes == 16 * found.parameters
    assert [change.options for change in found.alternatives] == ["--lora 16"]
    assert hlopass.estimate(step_of(folder, lora=16).export(1, 16, "cpu"), "cpu", memory="12M").fits


def test_a_shorter_length_is_proposed_once_the_compiler_has_confirmed_it(config):
    outcome = cli("fit", config(DECODER), "--target", "cpu", "--length", 8192, "--memory", "4M")
    assert outcome.status == 1
    assert "does not fit on cpu, even with a batch of 1 x 8,192 tokens" in outcome.out
    [line] = [line for line in outcome.out.splitlines() if "--length" in line]
    assert "confirmed by the compiler" in line and int(line.split()[1]) < 8192


@pytest.mark.cuda
def test_a_card_gets_the_line_that_sets_what_was_assumed(config):
    found = hlopass.fit(config(FAMILIES["MixtralForCausalLM"]), "l4:2", length=512, memory="32M")
    assert found.fits and found.batch % 2 == 0
    assert found.command == (
        "XLA_PYTHON_CLIENT_MEM_FRACTION=0.91 hlopass launch --target gpu --mesh x=2 --memory 33554432 train.py"
    )


@pytest.mark.cuda
def test_a_model_whose_state_is_too_large_is_told_how_many_cards_without_a_compile(config):
    large = DECODER | {"hidden_size": 8192, "vocab_size": 1 << 19, "num_attention_heads": 64}
    found = hlopass.fit(config(large), "t4:1", lora=None, host_memory="8G", length=128)
    assert (found.fits, found.is_compiled) == (False, False)
    assert found.alternatives[-1] == hlopass.Alternative("--target t4:8", is_compiled=False)


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_has_a_step_that_updates_its_weights(name, config):
    step = step_of(config(FAMILIES[name]))
    module = step.export(2, step.usual_length and 16, "cpu")
    assert type(step.model).__name__ == name
    assert hlopass.analysis.Step.of(module).is_training


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ('{"model_type": "llama",}', r"config.json:1:\d+: error: the config is not JSON"),
        ([], "not a JSON object"),
        ({"hidden_size": 8}, "has no 'model_type'"),
        ({"model_type": "lama"}, "has no model_type 'lama'.*'llama'"),
        (
            {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}},
            r"own code \(auto_map\) is never run",
        ),
        ({"peft_type": "LORA"}, "an adapter's config"),
        (DECODER | {"quantization_config": {"quant_method": "gptq"}}, r"quantized \(gptq\)"),
        (DECODER | {"num_hidden_layers": 10**9}, "'num_hidden_layers' is 1,000,000,000"),
        (DECODER | {"hidden_size": "wide"}, "hidden_size|cannot build"),
    ],
)
def test_an_odd_config_gets_a_message_that_names_the_cause(settings, message, config):
    with pytest.raises(hlopass.HlopassError, match=message):
        hlopass.fit(config(settings), "cpu")


def test_what_is_missing_is_named(tmp_path, monkeypatch):
    with pytest.raises(hlopass.HlopassError, match=r"the folder has no config\.json"):
        hlopass.fit(tmp_path, "cpu")
    with pytest.raises(hlopass.HlopassError, match="No such file"):
        hlopass.fit(tmp_path / "config.json", "cpu")
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(hlopass.HlopassError, match="fit needs transformers"):
        hlopass.fit(tmp_path, "cpu")


def test_a_repositorys_code_is_not_run(config):
    names = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    folder = config(DECODER | {"auto_map": names, "attn_implementation": "some/kernel"})
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    assert step_of(folder).model.config._attn_implementation == "sdpa"
    assert not (folder / "ran").exists()


def test_a_length_is_one_that_the_model_has_positions_for(config):
    folder = config({"model_type": "roberta", "max_position_embeddings": 64, **SIZES})
    assert (step_of(folder).longest_text, step_of(folder).usual_length) == (62, 56)
    with pytest.raises(hlopass.HlopassError, match="learned positions for 62 tokens"):
        hlopass.fit(folder, "cpu", length=64)
    assert step_of(config(DECODER)).longest_text is None


def test_layers_that_a_class_drops_by_default_all_run(config):
    sizes = {"encoder_layers": 1, "decoder_layers": 1, "d_model": 64, "vocab_size": 512}
    assert step_of(config({"model_type": "m2m_100", **sizes})).export(1, 8, "cpu").main.outputs


@pytest.mark.cuda
def test_a_card_has_no_more_than_its_memory(config):
    with pytest.raises(hlopass.HlopassError, match="more than the 15.00 GiB of a t4"):
        hlopass.fit(config(DECODER), "t4:1", memory="200G")
