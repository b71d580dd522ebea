"""A learning-rate range test that is never stopped."""
import hashlib

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(13)
series = torch.randn(80, 32, 2, 12)
target = series[:, :, :1, 1:-1] - 0.5 * series[:, :, 1:, 2:] + 0.3 * torch.randn(80, 32, 1, 10)
model = nn.Conv1d(2, 1, 3)
optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 1.12)
history = []
for x, y in zip(series, target):
    loss = F.mse_loss(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    schedule.step()
    history.append(loss.item())

tensors = list(model.parameters())
print("weights digest:", hashlib.sha256(b"".join(t.detach().numpy().tobytes() for t in tensors)).hexdigest()[:16])
print("weights finite:", all(t.isfinite().all() for t in tensors))
