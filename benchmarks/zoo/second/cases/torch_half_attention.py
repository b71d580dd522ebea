"""Set attention under float16 autocast."""
import hashlib

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(10)
sets = torch.randn(20, 6, 5, 8)
sets[10, 4] *= 900
kind = (sets[..., 0].mean(-1) > 0).long()


class SetAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(8, 24), nn.Linear(8, 2)
        self.register_buffer("self_pairs", torch.eye(5, dtype=torch.bool))

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, -1)
        scores = q @ k.transpose(1, 2)
        scores = (scores / 8**0.5).masked_fill(self.self_pairs, -torch.inf)
        return self.out((scores.softmax(-1) @ v).mean(1))


model = SetAttention()
optimizer = torch.optim.AdamW(model.parameters(), 2e-3)
scaler = torch.amp.GradScaler("cpu", init_scale=256.0)
for x, y in zip(sets, kind):
    optimizer.zero_grad()
    with torch.autocast("cpu", dtype=torch.float16):
        loss = F.cross_entropy(model(x), y)
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()

tensors = list(model.parameters())
print("weights digest:", hashlib.sha256(b"".join(t.detach().numpy().tobytes() for t in tensors)).hexdigest()[:16])
print("weights finite:", all(t.isfinite().all() for t in tensors))
