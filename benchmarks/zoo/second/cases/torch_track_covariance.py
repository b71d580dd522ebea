"""Gaussian track model that adds the sensor's reported covariance to its own."""
import hashlib

import torch
from torch import nn

torch.manual_seed(4)
state = torch.randn(20, 6, 5)
position = state[..., :2] + 0.3 * torch.randn(20, 6, 2)
reported = 0.2 * torch.eye(2).repeat(20, 6, 1, 1)
reported[8, 2] = torch.tensor([[0.2, 4.0], [4.0, 0.2]])


class Tracker(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean = nn.Linear(5, 2)
        self.log_noise = nn.Parameter(torch.zeros(2))

    def nll(self, x, y, sensor):
        covariance = sensor + torch.diag(self.log_noise.exp())
        error = (y - self.mean(x)).unsqueeze(-1)
        distance = (error.mT @ torch.linalg.solve(covariance, error)).flatten()
        volume = torch.logdet(covariance)
        return 0.5 * (distance + volume).mean()


model = Tracker()
optimizer = torch.optim.RMSprop(model.parameters(), 1e-2)
for batch in zip(state, position, reported):

    def closure():
        optimizer.zero_grad()
        loss = model.nll(*batch)
        loss.backward()
        return loss

    optimizer.step(closure)

tensors = list(model.parameters())
print("weights digest:", hashlib.sha256(b"".join(t.detach().numpy().tobytes() for t in tensors)).hexdigest()[:16])
print("weights finite:", all(t.isfinite().all() for t in tensors))
