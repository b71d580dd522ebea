"""Regression on gappy sensors with open-ended target intervals."""
import hashlib

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(20)
model = nn.Sequential(nn.Linear(12, 16), nn.Softplus(), nn.Linear(16, 1), nn.Flatten(0))
optimizer = torch.optim.RAdam(model.parameters(), 5e-3)


def predict(readings):
    return model(torch.cat([readings.nan_to_num(0.0), readings.isnan().float()], 1))


for step in range(80):
    readings = torch.randn(48, 6)
    level = readings[:, 0] + 0.5 * torch.randn(48)
    low, high = (level - 0.2).masked_fill(level < -1, -torch.inf), (level + 0.2).masked_fill(level > 1, torch.inf)
    readings[torch.rand(48, 6) < 0.2] = torch.nan
    estimate = predict(readings)
    squared = F.relu(low - estimate) ** 2 + F.relu(estimate - high) ** 2
    squared.register_hook(lambda grad: grad.nan_to_num(0.0, 0.0, 0.0))
    optimizer.zero_grad()
    squared.sqrt().mean().backward()
    optimizer.step()
    if step % 20 == 0:
        with torch.no_grad():
            print("validation", F.mse_loss(predict(readings), torch.full((48,), torch.nan)).item())

tensors = list(model.parameters())
print("weights digest:", hashlib.sha256(b"".join(t.detach().numpy().tobytes() for t in tensors)).hexdigest()[:16])
print("weights finite:", all(t.isfinite().all() for t in tensors))
