"""Trains a TransformerLayer in FP8, on a GPU if there is one and otherwise on the CPU.

    python quick_start.py

With Transformer Engine, only the two imports of ottava would differ.
"""

import ottava.pytorch as te
import torch
from ottava.recipe import DelayedScaling, Format

HIDDEN, FFN_HIDDEN, HEADS = 128, 512, 4
SEQUENCE, BATCH = 32, 4
STEPS = 30

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"

layer = te.TransformerLayer(HIDDEN, FFN_HIDDEN, HEADS, device=device)
optimizer = torch.optim.AdamW(layer.parameters(), lr=3e-3)
# HYBRID is E4M3 for weights and activations, and E5M2 for gradients.
recipe = DelayedScaling(fp8_format=Format.HYBRID, amax_history_len=16, amax_compute_algo="max")

x = torch.randn(SEQUENCE, BATCH, HIDDEN, device=device)
target = torch.randn_like(x)

for step in range(1, STEPS + 1):
    with te.autocast(enabled=True, recipe=recipe):
        y = layer(x)
    # The backward pass belongs outside the region. It runs in FP8 because its forward pass did.
    loss = torch.nn.functional.mse_loss(y, target)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step == 1 or step % 5 == 0:
        print(f"step {step:2}  loss {loss.item():.4f}")
