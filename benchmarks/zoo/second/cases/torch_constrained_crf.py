"""A CRF whose forbidden transitions live in a -inf buffer."""
import hashlib

import torch
from torch import nn

torch.manual_seed(16)
TAGS, LENGTH = 3, 4


class CRF(nn.Module):
    def __init__(self):
        super().__init__()
        self.emit, self.transition = nn.Linear(5, TAGS), nn.Parameter(torch.zeros(TAGS, TAGS))
        forbidden = torch.zeros(TAGS, TAGS)
        forbidden[0, 2] = -torch.inf
        self.register_buffer("forbidden", forbidden)
        self.register_buffer("best_f1", torch.tensor(-torch.inf))

    def forward(self, x, tags):
        scores, moves = self.emit(x), self.transition + self.forbidden
        alpha = scores[:, 0]
        for t in range(1, LENGTH):
            alpha = torch.logsumexp(alpha[:, :, None] + moves, 1) + scores[:, t]
        gold = scores.gather(2, tags[..., None]).sum((1, 2)) + moves[tags[:, :-1], tags[:, 1:]].sum(1)
        return (alpha.logsumexp(1) - gold).mean()


model = CRF()
optimizer = torch.optim.Adam(model.parameters(), 5e-3)
for _ in range(320):
    x = torch.randn(24, LENGTH, 5)
    tags = (x[..., :TAGS] + torch.randn(24, LENGTH, TAGS)).argmax(-1)
    for t in range(1, LENGTH):
        tags[:, t] = torch.where((tags[:, t - 1] == 0) & (tags[:, t] == 2), 1, tags[:, t])
    optimizer.zero_grad()
    model(x, tags).backward()
    optimizer.step()

tensors = list(model.parameters())
print("weights digest:", hashlib.sha256(b"".join(t.detach().numpy().tobytes() for t in tensors)).hexdigest()[:16])
print("weights finite:", all(t.isfinite().all() for t in tensors))
