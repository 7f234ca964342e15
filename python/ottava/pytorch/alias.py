"""Lets code that imports `transformer_engine` itself get ottava."""

import importlib
import importlib.metadata
import pkgutil
import re
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

from torch import nn

# Callers choose arguments and imports by the version, so it is that of the release whose interface we follow.
# Version requirements ignore the local label, which tells a reader of logs what is really running.
CLAIMED_VERSION = "2.20.0+ottava"

_OURS = "ottava.pytorch"
_THEIRS = "transformer_engine.pytorch"


def install_as_transformer_engine() -> None:
    """Makes `import transformer_engine` give ottava, for the rest of this process.

    Call it before accelerate, Lightning or other code looks for Transformer Engine. A second call does nothing.

    `transformer_engine.pytorch` and its submodules are then `ottava.pytorch` and its submodules, and
    `transformer_engine.common.recipe` is `ottava.recipe`. `importlib.metadata` finds a distribution
    `transformer-engine`. An installed Transformer Engine is hidden, and nothing is written to disk.

    The layers' `__module__` then starts with `transformer_engine.pytorch`, by which Lightning recognises them. So a
    process that unpickles a whole model saved after this call needs the call too. A `state_dict` does not.

    Raises `RuntimeError` if another `transformer_engine` is already imported.
    """
    imported = sys.modules.get("transformer_engine")
    if imported is not None:
        if getattr(imported, "__version__", None) == CLAIMED_VERSION:
            return
        raise RuntimeError(
            f"transformer_engine is already imported ({imported!r}); call install_as_transformer_engine() before "
            "anything imports it"
        )

    ours = _front_end_modules()
    recipe = importlib.import_module("ottava.recipe")
    common = _package("transformer_engine.common", recipe=recipe)
    root = _package("transformer_engine", common=common, pytorch=ours[_OURS], __version__=CLAIMED_VERSION)

    # An import of Transformer Engine that failed half way leaves some of its submodules behind.
    for name in [name for name in sys.modules if name.startswith("transformer_engine.")]:
        del sys.modules[name]
    sys.modules.update({root.__name__: root, common.__name__: common, "transformer_engine.common.recipe": recipe})
    for name, module in ours.items():
        alias = _THEIRS + name.removeprefix(_OURS)
        sys.modules[alias] = module
        for value in vars(module).values():
            if isinstance(value, type) and issubclass(value, nn.Module) and value.__module__ == name:
                # Python 3.13 and later drop this with the old name, and `inspect` needs it.
                first_line = vars(value).get("__firstlineno__")
                value.__module__ = alias
                if first_line is not None:
                    type.__setattr__(value, "__firstlineno__", first_line)
    sys.meta_path.insert(0, _DistributionFinder())


def _front_end_modules() -> dict[str, ModuleType]:
    """`ottava.pytorch` and every module under it. Python would run a second copy of any that had no alias."""
    package = importlib.import_module(_OURS)
    names = [_OURS, *(found.name for found in pkgutil.walk_packages(package.__path__, f"{_OURS}."))]
    return {name: importlib.import_module(name) for name in names}


def _package(name: str, **attributes: object) -> ModuleType:
    """A package with no files. `importlib.util.find_spec` needs its `__spec__`."""
    package = ModuleType(name, "ottava, under Transformer Engine's name.")
    vars(package).update(attributes, __spec__=ModuleSpec(name, None, is_package=True), __path__=[], __package__=name)
    return package


class _Distribution(importlib.metadata.Distribution):
    """The metadata that accelerate and Lightning ask for before they import Transformer Engine."""

    def read_text(self, filename: str) -> str | None:
        return {
            "METADATA": (
                f"Metadata-Version: 2.1\nName: transformer-engine\nVersion: {CLAIMED_VERSION}\n"
                "Summary: ottava, under Transformer Engine's name\n"
            ),
            "top_level.txt": "transformer_engine\n",
        }.get(filename)

    def locate_file(self, path: object) -> Path:
        return Path(__file__).parents[2] / str(path)


class _DistributionFinder(importlib.metadata.DistributionFinder):
    """Offers `_Distribution` to `importlib.metadata`."""

    def find_spec(self, *arguments: object, **keywords: object) -> None:
        """Finds no module, because the aliases are already in `sys.modules`."""

    def find_distributions(
        self, context: importlib.metadata.DistributionFinder.Context | None = None
    ) -> Iterator[importlib.metadata.Distribution]:
        context = context or self.Context()
        named = context.name is None or re.sub(r"[-_.]+", "-", context.name).lower() == "transformer-engine"
        # A search of other directories asks what is on disk there.
        if named and context.path == sys.path:
            yield _Distribution()
