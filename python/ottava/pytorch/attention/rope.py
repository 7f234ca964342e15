"""`RotaryPositionEmbedding`."""

import torch

from .._devices import default_device


class RotaryPositionEmbedding(torch.nn.Module):
    """Makes the table of angles that attention takes as `rotary_pos_emb`.

    Positions are divided by `seq_len_interpolation_factor` if `pretrained_max_position_embeddings` is given too, or by
    more if that is needed to fit them into the pretrained length.
    """

    inv_freq: torch.Tensor

    def __init__(
        self,
        dim: int,
        rotary_percent: float = 1.0,
        seq_len_interpolation_factor: float | None = None,
        pretrained_max_position_embeddings: int | None = None,
        rotary_base: float = 10000.0,
        interleaved: bool = False,
    ) -> None:
        super().__init__()
        self.seq_len_interpolation_factor = seq_len_interpolation_factor
        self.pretrained_max_position_embeddings = pretrained_max_position_embeddings
        self.rotary_base = rotary_base
        self.interleaved = interleaved
        self._channels = min(dim, int(dim * rotary_percent))
        # It is in Transformer Engine's checkpoints, and says where the table goes.
        self.register_buffer("inv_freq", self._frequencies(default_device()))

    def _frequencies(self, device: torch.device) -> torch.Tensor:
        exponents = torch.arange(0, self._channels, 2, dtype=torch.float32, device=device) / self._channels
        return torch.pow(self.rotary_base, exponents).reciprocal()

    def forward(self, max_seq_len: int, offset: int = 0) -> torch.Tensor:
        """Float32 `[max_seq_len, 1, 1, rotated channels]`, for the positions from `offset` on."""
        frequencies = self.inv_freq
        if frequencies.dtype != torch.float32:
            # `model.bfloat16()` has rounded the buffer, which would spoil far positions.
            frequencies = self._frequencies(frequencies.device)
        positions = torch.arange(offset, offset + max_seq_len, dtype=torch.float32, device=frequencies.device)
        factor, pretrained_length = self.seq_len_interpolation_factor, self.pretrained_max_position_embeddings
        if factor is not None and pretrained_length is not None:
            positions /= max(factor, max_seq_len / pretrained_length)
        pairs = positions[:, None] * frequencies
        angles = pairs.repeat_interleave(2, dim=1) if self.interleaved else pairs.repeat(1, 2)
        return angles[:, None, None]
