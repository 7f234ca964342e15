"""A module's amax histories, and `fp8_meta`, which shows them as Transformer Engine does."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from .. import _native
from ..recipe import DelayedScaling
from ._extra_state import decode, encode

FORWARD_KEY = "scaling_fwd"
BACKWARD_KEY = "scaling_bwd"


@dataclass(frozen=True)
class GemmNames:
    """How the native layer names the histories of one GEMM, such as `fc1_input_scaling` or `input_scaling3`."""

    prefix: str = ""
    suffix: str = ""

    def of(self, operand: str) -> str:
        return f"{self.prefix}{operand}_scaling{self.suffix}"


class ScalingState:
    """The histories of the GEMMs that a module owns itself."""

    def __init__(self, gemms: Sequence[GemmNames]) -> None:
        self._gemms = gemms
        operands = ("input", "weight", "gradient")
        self.histories = {gemm.of(operand): _native.History() for gemm in gemms for operand in operands}
        # The last that the module ran under. It gives `fp8_meta` its shape and its scales.
        self.recipe: DelayedScaling | None = None
        self._views: dict[str, ScalingView] = {}

    def __getstate__(self) -> dict[str, object]:
        read_edits()
        return {**vars(self), "_views": {}}

    def views(self) -> dict[str, ScalingView]:
        """Transformer Engine's columns: input, weight and output for each GEMM, and the two gradients."""
        read_edits()
        if self.recipe is None or not self._gemms:
            return {}
        if not self._views:
            for key, operands in (FORWARD_KEY, ("input", "weight", "output")), (BACKWARD_KEY, ("gradient", "dgrad")):
                columns = [self.histories.get(gemm.of(operand)) for gemm in self._gemms for operand in operands]
                self._views[key] = ScalingView(columns, is_gradient=key == BACKWARD_KEY, recipe=self.recipe)
            _viewed.add(self)
        self.refresh()
        return self._views

    def refresh(self) -> None:
        for view in self._views.values():
            assert self.recipe is not None
            view.refresh(self.recipe)

    def to_tensor(self) -> torch.Tensor:
        read_edits()
        return encode([history.read() for history in self.histories.values()])

    def load(self, state: object) -> None:
        """The inverse of `to_tensor`. After an error nothing has changed."""
        for history, values in zip(self.histories.values(), decode(state, len(self.histories)), strict=True):
            history.write(values)
        self.refresh()


class ScalingView:
    """The scales and amax histories of one direction, on the host and in Transformer Engine's layout.

    The tensors follow each update in place, and what is written to them takes effect at the next region or backward
    pass. Row 0 of `amax_history` is zero, and its last row is the newest.
    """

    def __init__(self, columns: list[_native.History | None], is_gradient: bool, recipe: DelayedScaling) -> None:
        # Outputs are never cast, so their columns have no history.
        self._columns = columns
        self._is_gradient = is_gradient
        with torch.inference_mode(False):
            self.scale = torch.ones(len(columns), dtype=torch.float32, device="cpu")
            self.amax_history = self.scale.new_zeros(recipe.amax_history_len, len(columns))
        self.refresh(recipe)

    def refresh(self, recipe: DelayedScaling) -> None:
        self._target_max = recipe._to_native().target_max(self._is_gradient)
        if len(self.amax_history) != recipe.amax_history_len:
            self.amax_history.resize_(recipe.amax_history_len, len(self._columns)).zero_()
        for column, history in enumerate(self._columns):
            if history is None:
                continue
            values = history.read()
            oldest_first = values[1 : recipe.amax_history_len][::-1]
            padding = [0.0] * (recipe.amax_history_len - len(oldest_first))
            self.amax_history[:, column] = self.scale.new_tensor(padding + oldest_first)
            self.scale[column] = self._target_max / values[0] if values else 1.0
        self._remember()

    def read_edits(self) -> None:
        is_edited = (self.scale != self._shown_scale) | (self.amax_history != self._shown_history).any(0)
        for column in is_edited.nonzero().flatten().tolist():
            if (history := self._columns[column]) is not None:
                past = [amax for amax in self.amax_history[1:, column].flip(0).tolist() if amax != 0]
                history.write([float(self._target_max / self.scale[column]), *past])
        self._remember()

    def _remember(self) -> None:
        self._shown_scale = self.scale.clone()
        self._shown_history = self.amax_history.clone()


# Keeping a view up to date makes the host wait for the device, so only modules whose `fp8_meta` was read have one.
_viewed: weakref.WeakSet[ScalingState] = weakref.WeakSet()


def read_edits() -> None:
    if _viewed:
        for state in _viewed:
            for view in state._views.values():
                view.read_edits()


def refresh_views() -> None:
    if _viewed:
        for state in _viewed:
            state.refresh()
