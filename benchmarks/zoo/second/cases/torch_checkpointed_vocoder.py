"""Complex spectral blocks under activation checkpointing."""
import hashlib

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

torch.manual_seed(7)
clean = torch.randn(18, 8, 1, 32)
noisy = clean + 0.3 * torch.randn_like(clean)
noisy[9, [1, 6]] = 0


class SpectralBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.filter = nn.Conv1d(1, 4, 5, padding=2, bias=False)
        self.mix = nn.Conv1d(4, 1, 1)

    def forward(self, wave):
        spectrum = torch.fft.rfft(self.filter(wave))
        power = spectrum.real.square() + spectrum.imag.square()
        compressed = power.pow(0.3)
        return self.mix(compressed)


block, head = SpectralBlock(), nn.Linear(17, 17)
weights = [*block.parameters(), *head.parameters()]
optimizer = torch.optim.Adam(weights, 3e-3)
for x, y in zip(noisy, clean):
    estimate = head(checkpoint(block, x, use_reentrant=False))
    loss = F.l1_loss(estimate, torch.fft.rfft(y).abs().log1p())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()

tensors = list(weights)
print("weights digest:", hashlib.sha256(b"".join(t.detach().numpy().tobytes() for t in tensors)).hexdigest()[:16])
print("weights finite:", all(t.isfinite().all() for t in tensors))
