"""The examples train. Run as a script, this file is one rank of the fine-tuning runs."""

import contextlib
import importlib.util
import random
import re
import runpy
import sys
from pathlib import Path

import ottava.pytorch as te
import pytest
import torch
import torch.distributed as dist

EXAMPLES = Path(__file__).parents[1] / "examples"
FRAMEWORKS = ["fsdp2", "accelerate"]
STEPS = 30
WORDS = 61
LAYERS = 2


def test_the_quick_start_trains_a_layer_in_fp8(capsys):
    layer = runpy.run_path(str(EXAMPLES / "quick_start.py"))["layer"]
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", capsys.readouterr().out)]
    assert losses[-1] < losses[0] / 2
    assert ran_in_fp8(layer.layernorm_mlp)


def ran_in_fp8(module):
    """Whether both passes have recorded an amax and moved a scale."""
    states = [module.fp8_meta.get(key) for key in ("scaling_fwd", "scaling_bwd")]
    return all(state is not None and state.amax_history.max() > 0 and state.scale[0] != 1 for state in states)


def write_model_and_text(folder):
    """A tiny random Llama, and a text in which each word has one of four successors. So the loss stays above ln 4."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    tokenizer = Tokenizer(models.WordLevel({f"w{word}": word for word in range(WORDS)}, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=WORDS,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=LAYERS,
        num_attention_heads=4,
        num_key_value_heads=2,
        tie_word_embeddings=True,
    )
    LlamaForCausalLM(config).save_pretrained(folder)
    choices, words = random.Random(0), [0]
    for _ in range(10_000):
        words.append((7 * words[-1] + choices.randrange(4)) % WORDS)
    (folder / "text.txt").write_text(" ".join(f"w{word}" for word in words))


def run_rank(folder):
    """All four runs share one launch, because the imports take longer than the training."""
    from accelerate.state import AcceleratorState

    example = runpy.run_path(str(EXAMPLES / "fine_tune.py"))
    dist.init_process_group("gloo")
    if dist.get_rank() == 0:
        write_model_and_text(folder)
    dist.barrier()
    for framework in FRAMEWORKS:
        for precision in ("float32", "fp8"):
            arguments = [str(folder), str(folder / "text.txt"), "--framework", framework, "--precision", precision]
            arguments += f"--steps {STEPS} --batch 8 --length 32 --learning-rate 3e-3".split()
            path = folder / f"{framework}-{precision}-{dist.get_rank()}.log"
            with path.open("w") as log, contextlib.redirect_stdout(log):
                model = example["fine_tune"](example["parser"]().parse_args(arguments), torch.device("cpu"))
                linears = [module for module in model.modules() if isinstance(module, te.Linear)]
                print(f"linears in FP8: {sum(map(ran_in_fp8, linears))}")
                print(f"model: {type(model).__name__}")
            AcceleratorState._reset_state(reset_partial_state=True)
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def log(torchrun, tmp_path_factory):
    """A function that gives what one rank printed in one run."""
    for package in ("transformers", "accelerate"):
        if importlib.util.find_spec(package) is None:
            pytest.skip(f"needs {package}")
    folder = tmp_path_factory.mktemp("fine_tuning")
    torchrun(__file__, folder)
    return lambda framework, precision, rank=0: (folder / f"{framework}-{precision}-{rank}.log").read_text()


def losses(text):
    return {label: float(loss) for label, loss in re.findall(r"^(.+) loss (\S+)$", text, re.MULTILINE)}


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_fp8_comes_within_two_percent_of_float32(log, framework):
    float32, fp8 = losses(log(framework, "float32")), losses(log(framework, "fp8"))
    assert float32["final held-out"] < 0.6 * float32["initial held-out"]
    for label in (f"step {STEPS}", "final held-out"):
        assert fp8[label] == pytest.approx(float32[label], rel=0.02)
    assert fp8 != float32


@pytest.mark.parametrize(("framework", "wrapper"), [("fsdp2", "FSDPLlama"), ("accelerate", "DistributedDataParallel")])
@pytest.mark.parametrize("rank", [0, 1])
def test_every_linear_ran_in_fp8_on_each_rank(log, framework, wrapper, rank):
    assert f"linears in FP8: {7 * LAYERS + 1}\nmodel: {wrapper}" in log(framework, "fp8", rank)
    assert f"linears in FP8: 0\nmodel: {wrapper}" in log(framework, "float32", rank)


if __name__ == "__main__":
    run_rank(Path(sys.argv[1]))
