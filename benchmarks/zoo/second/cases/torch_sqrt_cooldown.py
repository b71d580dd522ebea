"""A classifier whose cool-down was planned for fewer steps than it runs."""
import hashlib

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(12)
PLANNED = 20
x = torch.randn(32, 16, 6)
y = x[..., :3].argmax(-1)
model = nn.Sequential(nn.Linear(6, 16), nn.LayerNorm(16), nn.ReLU(), nn.Linear(16, 3))
groups = [
    {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.1},
    {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
]
optimizer = torch.optim.AdamW(groups, lr=1e-2)
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: float(np.sqrt(1 - step / PLANNED)))

for inputs, labels in zip(x, y):
    optimizer.zero_grad()
    F.cross_entropy(model(inputs), labels).backward()
    optimizer.step()
    schedule.step()

tensors = list(model.parameters())
print("weights digest:", hashlib.sha256(b"".join(t.detach().numpy().tobytes() for t in tensors)).hexdigest()[:16])
print("weights finite:", all(t.isfinite().all() for t in tensors))
