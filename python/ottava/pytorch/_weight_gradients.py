"""Weight gradients that do not go to `.grad` at once: `fuse_wgrad_accumulation` and `delay_wgrad_compute`."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class WeightGradients:
    """Where one call's weight gradients go."""

    # The parameters that the call was given, which end its list of tensors.
    parameters: list[torch.Tensor]
    uses_main_grad: bool
    overwrites_main_grad: bool
    # The module's queue for `backward_dw`, if they wait for that.
    queue: deque[Callable[[], None]] | None

    def __post_init__(self) -> None:
        weights = [each for each in self.parameters if each.ndim == 2 and each.requires_grad]
        if self.uses_main_grad and any(getattr(weight, "main_grad", None) is None for weight in weights):
            raise RuntimeError("fuse_wgrad_accumulation needs a tensor `main_grad` on every trained weight")

    def divert(self, gradients: list[torch.Tensor | None]) -> None:
        """Takes the weights' gradients out of those that autograd gets."""
        taken = []
        for index, parameter in enumerate(self.parameters, start=len(gradients) - len(self.parameters)):
            gradient = gradients[index]
            if parameter.ndim != 2 or gradient is None:
                continue
            taken.append((parameter, gradient))
            gradients[index] = None
            if self.uses_main_grad and hasattr(parameter, "grad_added_to_main_grad"):
                # Megatron's data parallelism needs its hook to fire, which takes some gradient.
                parameter.grad_added_to_main_grad = True
                gradients[index] = parameter.new_zeros(()).expand_as(parameter)

        @torch.no_grad()
        def deliver() -> None:
            for weight, gradient in taken:
                self._deliver(weight, gradient)

        if self.queue is None:
            deliver()
        else:
            self.queue.append(deliver)

    def _deliver(self, weight: torch.Tensor, gradient: torch.Tensor) -> None:
        if self.uses_main_grad:
            main_grad: torch.Tensor = weight.main_grad  # type: ignore[attr-defined]
            write = main_grad.copy_ if self.overwrites_main_grad else main_grad.add_
            write(gradient.view_as(main_grad))
        elif weight.grad is None:
            weight.grad = gradient.to(weight.dtype)
        else:
            weight.grad += gradient
