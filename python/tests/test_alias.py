"""`install_as_transformer_engine`.

The alias lasts as long as its process, so the checks run in a child process, which is this file run as a script.
They share one child, because the imports take longer than the checks.
"""

import importlib
import importlib.metadata
import importlib.util
import inspect
import json
import os
import pickle
import pkgutil
import subprocess
import sys
import traceback
import types
from pathlib import Path

import ottava.pytorch as ours
import ottava.recipe
import pytest
import torch
from torch import nn

CHECKS = {}


def check(function):
    CHECKS[function.__name__] = function
    return function


def plain_model():
    return nn.Sequential(nn.Linear(32, 64), nn.LayerNorm(64), nn.GELU(), nn.Linear(64, 16, bias=False))


def ran_in_fp8(module):
    """Whether both passes have recorded an amax and moved a scale."""
    states = [module.fp8_meta.get(key) for key in ("scaling_fwd", "scaling_bwd")]
    return all(state is not None and state.amax_history.max() > 0 and state.scale[0] != 1 for state in states)


def assert_trains_in_fp8(model, optimizer, backward, dtype=torch.float32):
    x, target = torch.randn(16, 32, dtype=dtype), torch.randn(16, 16)
    losses = []
    for _ in range(20):
        loss = nn.functional.mse_loss(model(x).float(), target)
        backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 2
    assert [ran_in_fp8(module) for module in model.modules() if isinstance(module, ours.Linear)] == [True, True]
    assert sum(isinstance(module, ours.LayerNorm) for module in model.modules()) == 1


@check
def imports_give_the_same_modules():
    import transformer_engine
    import transformer_engine.pytorch as te
    from transformer_engine.common import recipe
    from transformer_engine.pytorch.fp8 import check_mxfp8_support

    assert te is transformer_engine.pytorch is ours
    assert recipe is transformer_engine.common.recipe is ottava.recipe
    assert check_mxfp8_support is ours.fp8.check_mxfp8_support
    names = [found.name for found in pkgutil.walk_packages(ours.__path__, "ottava.pytorch.")]
    assert {f"ottava.pytorch.{name}" for name in ("module", "attention", "distributed", "utils")} <= set(names)
    for name in names:
        assert importlib.import_module(name.replace("ottava", "transformer_engine")) is sys.modules[name]
        assert sys.modules[name].__name__ == sys.modules[name].__spec__.name == name


@check
def what_we_lack_is_not_found():
    for name in ("transformer_engine.jax", "transformer_engine.pytorch.router", "transformer_engine.common.utils"):
        with pytest.raises(ModuleNotFoundError, match=name):
            importlib.import_module(name)


@check
def the_package_and_its_metadata_hide_an_installed_one():
    import transformer_engine

    assert importlib.util.find_spec("transformer_engine").name == "transformer_engine"
    assert importlib.util.find_spec("transformer_engine.pytorch") is ours.__spec__
    for name in ("transformer-engine", "transformer_engine", "Transformer.Engine"):
        assert importlib.metadata.version(name) == transformer_engine.__version__ == "2.20.0+ottava"
    assert "transformer-engine" in importlib.metadata.packages_distributions()["transformer_engine"]
    assert not list(importlib.metadata.distributions(path=[]))
    assert importlib.metadata.entry_points(group="console_scripts", name="torchrun")
    with pytest.raises(importlib.metadata.PackageNotFoundError):
        importlib.metadata.version("transformer-engine-torch")


@check
def a_second_call_changes_nothing():
    before = (sys.modules["transformer_engine"], list(sys.meta_path), ours.Linear.__module__)
    ours.install_as_transformer_engine()
    assert (sys.modules["transformer_engine"], sys.meta_path, ours.Linear.__module__) == before


@check
def renamed_classes_still_pickle_and_show_their_source():
    model = ours.convert(plain_model())
    x = torch.randn(4, 32)
    assert torch.equal(pickle.loads(pickle.dumps(model))(x), model(x))
    assert "class Linear" in inspect.getsource(ours.Linear)


@check
def superbench_calls_train_in_float16():
    import transformer_engine.pytorch as te
    from transformer_engine.common.recipe import DelayedScaling, Format

    model = plain_model().half()
    with torch.no_grad():
        for index, old in enumerate(model):
            if isinstance(old, nn.Linear):
                bias = old.bias is not None
                model[index] = te.Linear(old.in_features, old.out_features, bias=bias, params_dtype=torch.float16)
            elif isinstance(old, nn.LayerNorm):
                model[index] = te.LayerNorm(old.normalized_shape[0], eps=old.eps, params_dtype=torch.float16)
            for name, parameter in old.named_parameters():
                getattr(model[index], name).copy_(parameter)
    recipe = DelayedScaling(fp8_format=Format["HYBRID"], amax_history_len=16, amax_compute_algo="max")
    forward = model.forward

    def in_fp8(x):
        with te.fp8_autocast(enabled=True, fp8_recipe=recipe):
            return forward(x)

    model.forward = in_fp8
    assert_trains_in_fp8(model, torch.optim.SGD(model.parameters(), lr=0.3), torch.Tensor.backward, torch.float16)


def prepared_by_accelerate(**recipe):
    accelerate = pytest.importorskip("accelerate")
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    handler = accelerate.utils.TERecipeKwargs(**recipe)
    accelerator = accelerate.Accelerator(cpu=True, mixed_precision="fp8", kwargs_handlers=[handler])
    model = plain_model()
    return *accelerator.prepare(model, torch.optim.Adam(model.parameters(), lr=1e-2)), accelerator.backward


@check
def accelerate_converts_and_trains_in_fp8():
    model, optimizer, backward = prepared_by_accelerate(fp8_format="E4M3", amax_history_len=8, margin=1)
    assert_trains_in_fp8(model, optimizer, backward)
    recipe = model[0].fp8_meta["recipe"]
    assert (recipe.fp8_format, recipe.amax_history_len, recipe.margin) == (ottava.recipe.Format.E4M3, 8, 1)


@check
def accelerate_uses_mxfp8_when_asked():
    model, _, _ = prepared_by_accelerate(use_mxfp8_block_scaling=True)
    x = torch.randn(32, 32)
    with torch.autocast("cpu", torch.bfloat16), ours.autocast(recipe=ottava.recipe.MXFP8BlockScaling()):
        expected = nn.Sequential(*model)(x).float()
    assert torch.equal(model(x), expected)
    assert not torch.equal(model.eval()(x), expected)


def fabric(**options):
    lightning = pytest.importorskip("lightning")
    precision = lightning.fabric.plugins.TransformerEnginePrecision(
        recipe={"fp8_format": "HYBRID", "amax_history_len": 8}, **options
    )
    return lightning.Fabric(accelerator="cpu", devices=1, plugins=precision)


@check
def lightning_converts_and_trains_in_fp8():
    for dtype in (torch.bfloat16, torch.float32):
        launcher, model = fabric(weights_dtype=dtype), plain_model()
        # Lightning's conversion makes new parameters, so the optimiser comes after it.
        model = launcher.setup_module(model)
        optimizer = launcher.setup_optimizers(torch.optim.Adam(model.parameters(), lr=1e-2))
        assert_trains_in_fp8(model, optimizer, launcher.backward)
        assert {parameter.dtype for parameter in model.parameters()} == {dtype}


@check
def lightning_builds_our_layers_in_init_module():
    launcher = fabric(weights_dtype=torch.bfloat16, replace_layers=True)
    with launcher.init_module():
        model = plain_model()
    model, optimizer = launcher.setup(model, torch.optim.Adam(model.parameters(), lr=1e-2))
    assert_trains_in_fp8(model, optimizer, launcher.backward)


@check
def lightnings_trainer_runs_in_fp8():
    lightning = pytest.importorskip("lightning")

    class Task(lightning.LightningModule):
        def training_step(self, batch):
            return self.model(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    task = Task()
    task.model = plain_model()
    trainer = lightning.Trainer(accelerator="cpu", precision="transformer-engine", max_epochs=1, barebones=True)
    trainer.fit(task, torch.utils.data.DataLoader(torch.randn(24, 32), batch_size=8))
    assert ran_in_fp8(task.model[0]) and ran_in_fp8(task.model[3])


@check
def lightning_recognises_our_layers_and_converts_no_more():
    launcher = fabric(weights_dtype=torch.float32)
    for layer in (ours.Linear(16, 16), ours.RMSNorm(16), ours.LayerNormMLP(16, 32), ours.TransformerLayer(16, 32, 2)):
        model = nn.Sequential(layer, nn.Linear(16, 16))
        launcher.setup_module(model)
        assert type(model[1]) is nn.Linear


def run_checks(results_path):
    ours.install_as_transformer_engine()
    results = {}
    for name, function in CHECKS.items():
        torch.manual_seed(0)
        try:
            function()
            results[name] = "passed"
        except pytest.skip.Exception as reason:
            results[name] = f"skipped: {reason}"
        except (Exception, pytest.fail.Exception):
            results[name] = traceback.format_exc()
    results_path.write_text(json.dumps(results))


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """Runs the checks on the CPU, with a broken Transformer Engine installed."""
    folder = tmp_path_factory.mktemp("alias")
    (folder / "transformer_engine").mkdir()
    (folder / "transformer_engine/__init__.py").write_text("raise RuntimeError('the installed package ran')")
    (folder / "transformer_engine-0.1.dist-info").mkdir()
    (folder / "transformer_engine-0.1.dist-info/METADATA").write_text("Name: transformer_engine\nVersion: 0.1\n")
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, __file__, folder / "results.json"], env=environment, check=True, timeout=600)
    return json.loads((folder / "results.json").read_text())


@pytest.mark.parametrize("name", CHECKS)
def test_after_the_call(results, name):
    if results[name].startswith("skipped"):
        pytest.skip(results[name])
    assert results[name] == "passed", results[name]


def test_importing_ottava_installs_no_alias():
    assert sys.modules.get("transformer_engine.pytorch") is not ours
    assert ours.Linear.__module__.startswith("ottava.")


def test_it_is_an_error_if_the_real_one_is_imported(monkeypatch):
    real = types.ModuleType("transformer_engine")
    monkeypatch.setitem(sys.modules, "transformer_engine", real)
    with pytest.raises(RuntimeError, match="transformer_engine is already imported"):
        ours.install_as_transformer_engine()
    assert sys.modules["transformer_engine"] is real
    assert ours.Linear.__module__.startswith("ottava.")


if __name__ == "__main__":
    run_checks(Path(sys.argv[1]))
