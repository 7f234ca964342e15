"""FP8 and FP4 recipes, as in `transformer_engine.common.recipe`.

A recipe may be changed at any time. `autocast` reads it on entry.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from . import _native

__all__ = [
    "DelayedScaling",
    "Float8BlockScaling",
    "Float8CurrentScaling",
    "Format",
    "MMParams",
    "MXFP4BlockScaling",
    "MXFP8BlockScaling",
    "NVFP4BlockScaling",
    "Recipe",
]


class _LargestValues(NamedTuple):
    max_fwd: float
    max_bwd: float


class Format(Enum):
    """The types of the codes. `HYBRID` is E4M3 for inputs and weights, and E5M2 for gradients."""

    E2M1 = _LargestValues(6.0, 6.0)
    E4M3 = _LargestValues(448.0, 448.0)
    E5M2 = _LargestValues(57344.0, 57344.0)
    HYBRID = _LargestValues(448.0, 57344.0)


@dataclass(frozen=True)
class MMParams:
    """Whether a GEMM promotes the tensor cores' partial sums to float32."""

    use_split_accumulator: bool = True


class Recipe:
    """Where the scales of FP8 casts come from."""

    fp8_format: Format
    fp8_dpa: bool
    fp8_mha: bool
    backward_override: str | None

    @classmethod
    def delayed(cls) -> bool:
        return issubclass(cls, DelayedScaling)

    @classmethod
    def float8_current_scaling(cls) -> bool:
        return issubclass(cls, Float8CurrentScaling)

    @classmethod
    def float8_per_tensor_scaling(cls) -> bool:
        return cls.delayed() or cls.float8_current_scaling()

    @classmethod
    def float8_block_scaling(cls) -> bool:
        return issubclass(cls, Float8BlockScaling)

    @classmethod
    def mxfp8(cls) -> bool:
        return issubclass(cls, MXFP8BlockScaling)

    @classmethod
    def nvfp4(cls) -> bool:
        return issubclass(cls, NVFP4BlockScaling)

    @classmethod
    def custom(cls) -> bool:
        return False

    def __post_init__(self) -> None:
        self._to_native()

    def _to_native(self) -> _native.Recipe:
        """Checks every field. Equal recipes give the same object."""
        if not isinstance(self.fp8_format, Format):
            raise TypeError(f"fp8_format is {self.fp8_format!r}; use a Format, such as Format.HYBRID")
        self._require(backward_override=None)
        if self.fp8_mha and not self.fp8_dpa:
            raise ValueError("fp8_mha needs fp8_dpa=True")
        recipe = self._build(self.fp8_format.name)
        return _with_fp8_attention(recipe, bool(self.fp8_mha)) if self.fp8_dpa else recipe

    def _build(self, fp8_format: str) -> _native.Recipe:
        raise NotImplementedError(f"ottava has no recipe {type(self).__name__}")

    def _require(self, **followed: object) -> None:
        for name, value in followed.items():
            if getattr(self, name) != value:
                raise NotImplementedError(f"ottava follows only {name}={value!r}, not {getattr(self, name)!r}")


@lru_cache(maxsize=64)
def _cached(kind: str, *settings: object) -> _native.Recipe:
    recipe: _native.Recipe = getattr(_native.Recipe, kind)(*settings)
    return recipe


@lru_cache(maxsize=64)
def _with_fp8_attention(recipe: _native.Recipe, fp8_mha: bool) -> _native.Recipe:
    return recipe.with_fp8_attention(fp8_mha)


@dataclass
class DelayedScaling(Recipe):
    """One scale per tensor, from the amaxes of earlier steps.

    `first_scale` is the scale while the history is empty: `"measured"` from the tensor itself, or `"one"` as in
    Transformer Engine. `interval` and `override_linear_precision` are from its earlier releases.
    """

    margin: int = 0
    fp8_format: Format = Format.HYBRID
    amax_history_len: int = 1024
    amax_compute_algo: Literal["max", "most_recent"] = "max"
    scaling_factor_compute_algo: Callable[..., Any] | None = None
    reduce_amax: bool = True
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = None
    first_scale: Literal["measured", "one"] = field(default="measured", kw_only=True)
    interval: int = field(default=1, kw_only=True, repr=False)
    override_linear_precision: tuple[bool, bool, bool] = field(default=(False, False, False), kw_only=True, repr=False)

    def _build(self, fp8_format: str) -> _native.Recipe:
        self._require(scaling_factor_compute_algo=None)
        # Transformer Engine's last default for `interval` was -1, and meant every step too.
        if self.interval not in (1, -1):
            self._require(interval=1)
        if any(self.override_linear_precision):
            self._require(override_linear_precision=(False, False, False))
        if self.amax_compute_algo not in ("max", "most_recent"):
            raise ValueError(f"amax_compute_algo is {self.amax_compute_algo!r}; use 'max' or 'most_recent'")
        if self.first_scale not in ("measured", "one"):
            raise ValueError(f"first_scale is {self.first_scale!r}; use 'measured' or 'one'")
        if self.amax_history_len < 1:
            raise ValueError(f"amax_history_len is {self.amax_history_len}; use at least 1")
        uses_most_recent = self.amax_compute_algo == "most_recent"
        starts_at_one = self.first_scale == "one"
        return _cached("delayed", fp8_format, self.margin, self.amax_history_len, uses_most_recent, starts_at_one)


@dataclass
class Float8CurrentScaling(Recipe):
    """One scale per tensor, from its own amax."""

    use_power_2_scales: bool = False
    fp8_format: Format = Format.HYBRID
    fp8_gemm_fprop: MMParams = MMParams()
    fp8_gemm_dgrad: MMParams = MMParams()
    fp8_gemm_wgrad: MMParams = MMParams()
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = None

    def _build(self, fp8_format: str) -> _native.Recipe:
        self._require(use_power_2_scales=False, fp8_gemm_dgrad=MMParams(), fp8_gemm_wgrad=MMParams())
        return _cached("current", fp8_format, not self.fp8_gemm_fprop.use_split_accumulator)


@dataclass
class Float8BlockScaling(Recipe):
    """A power of two for each block of 128 values, and for each 128 x 128 tile of a weight."""

    use_f32_scales: bool = False
    fp8_format: Format = Format.E4M3
    x_block_scaling_dim: int = 1
    w_block_scaling_dim: int = 2
    grad_block_scaling_dim: int = 1
    fp8_gemm_fprop: MMParams = MMParams()
    fp8_gemm_dgrad: MMParams = MMParams()
    fp8_gemm_wgrad: MMParams = MMParams()
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = None

    def _build(self, fp8_format: str) -> _native.Recipe:
        self._require(use_f32_scales=False, x_block_scaling_dim=1, w_block_scaling_dim=2, grad_block_scaling_dim=1)
        self._require(fp8_gemm_fprop=MMParams(), fp8_gemm_dgrad=MMParams(), fp8_gemm_wgrad=MMParams())
        return _cached("block", fp8_format)


@dataclass
class MXFP8BlockScaling(Recipe):
    """An E8M0 scale for each block of 32 values."""

    margin: int = 0
    fp8_format: Format = Format.E4M3
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = None
    enable_2d_quantization: bool = False

    def _build(self, fp8_format: str) -> _native.Recipe:
        self._require(margin=0, enable_2d_quantization=False)
        return _cached("mxfp8", fp8_format)


@dataclass
class NVFP4BlockScaling(Recipe):
    """FP4 with an E4M3 scale for each block of 16 values, and a float32 scale for the tensor.

    Gradients are rounded stochastically only in training mode. The random numbers come from PyTorch's generator.
    """

    disable_rht: bool = False
    disable_stochastic_rounding: bool = False
    disable_2d_quantization: bool = False
    row_scaled_activation: bool = False
    nvfp4_4over6: str = "none"
    fp4_format: Format = field(default=Format.E2M1, kw_only=True)
    fp8_format: Format = field(default=Format.E4M3, kw_only=True)
    fp8_dpa: bool = field(default=False, kw_only=True)
    fp8_mha: bool = field(default=False, kw_only=True)
    backward_override: str | None = field(default=None, kw_only=True)

    def _build(self, fp8_format: str) -> _native.Recipe:
        self._require(fp4_format=Format.E2M1, fp8_format=Format.E4M3, row_scaled_activation=False, nvfp4_4over6="none")
        return _cached(
            "nvfp4", not self.disable_rht, not self.disable_stochastic_rounding, not self.disable_2d_quantization
        )


@dataclass(kw_only=True)
class MXFP4BlockScaling(Recipe):
    """FP4 with an E8M0 scale for each block of 32 values. It is ottava's own, and otherwise works as NVFP4 does."""

    disable_rht: bool = False
    disable_stochastic_rounding: bool = False
    enable_2d_quantization: bool = False
    fp8_format: Format = field(default=Format.E2M1, init=False)
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = None

    def _build(self, fp8_format: str) -> _native.Recipe:
        return _cached("mxfp4", not self.disable_rht, not self.disable_stochastic_rounding, self.enable_2d_quantization)
