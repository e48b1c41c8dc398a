"""Prints what PyTorch gives for the whole batch of test_pipeline.py: `python -m tests.nn.record_pipeline`."""

import torch

from tests.nn.test_pipeline import LABELS, WEIGHTS, X

first, second, third = weights = [torch.tensor(weight, requires_grad=True) for weight in WEIGHTS]
hidden = torch.tanh(torch.tensor(X) @ first)
skipped, gate = torch.sin(hidden), hidden > 0
logits = (torch.tanh(hidden @ second) * gate + skipped) @ third
loss = torch.nn.functional.cross_entropy(logits, torch.tensor(LABELS))
loss.backward()
print(f"TORCH_LOSS = {loss.item()!r}")
print(f"TORCH_GRADIENTS = {[weight.grad.numpy().round(12).tolist() for weight in weights]}")
