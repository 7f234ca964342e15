"""FP8 transformer layers. `ottava.pytorch` and `ottava.recipe` follow Transformer Engine's interface."""

from ._native import VERSION as __version__

__all__ = ["__version__"]
