"""SimCLR under float16 autocast, with a scaler that grows quickly."""
import hashlib

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(18)
N = 12
encoder = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 6))
optimizer = torch.optim.SGD(encoder.parameters(), 0.02, momentum=0.9)
scaler = torch.amp.GradScaler("cpu", growth_interval=10)
partner = torch.arange(2 * N).roll(N)
for _ in range(330):
    views = torch.randn(N, 8).repeat(2, 1) + 0.5 * torch.randn(2 * N, 8)
    with torch.autocast("cpu", dtype=torch.float16):
        z = F.normalize(encoder(views), dim=1)
        similarity = z @ z.T / 0.5
        similarity.fill_diagonal_(float("-inf"))
        loss = F.cross_entropy(similarity, partner)
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()

tensors = list(encoder.parameters())
print("weights digest:", hashlib.sha256(b"".join(t.detach().numpy().tobytes() for t in tensors)).hexdigest()[:16])
print("weights finite:", all(t.isfinite().all() for t in tensors))
