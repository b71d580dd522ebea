"""Click model with inverse-propensity weights."""
import hashlib

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(15)
context = torch.randn(28, 16, 8)
clicked = (context[..., 0] + torch.randn(28, 16) > 0).float()
propensity = torch.rand(28, 16) * 0.5 + 0.4
propensity[17, 5] = 1e-25
model = nn.Sequential(nn.Linear(8, 16), nn.PReLU(), nn.Linear(16, 1), nn.Flatten(0))
optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, nesterov=True)

for x, y, p in zip(context, clicked, propensity):
    loss = F.binary_cross_entropy_with_logits(model(x), y, weight=1 / p)
    optimizer.zero_grad()
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 2.0)
    optimizer.step()

tensors = list(model.parameters())
print("weights digest:", hashlib.sha256(b"".join(t.detach().numpy().tobytes() for t in tensors)).hexdigest()[:16])
print("weights finite:", all(t.isfinite().all() for t in tensors))
