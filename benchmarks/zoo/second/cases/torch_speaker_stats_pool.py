"""Speaker classifier with mean and standard deviation pooling, and an EMA copy."""
import hashlib

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

torch.manual_seed(6)
frames = torch.randn(20, 6, 12, 5)
lengths = torch.randint(5, 13, (20, 6))
lengths[11, 3] = 1
speaker = torch.randint(4, (20, 6))


class StatsPool(nn.Module):
    def forward(self, hidden, lengths):
        pooled = []
        for sequence, length in zip(hidden, lengths.tolist()):
            voiced = sequence[:length]
            pooled.append(torch.cat([voiced.mean(0), voiced.std(0)]))
        return torch.stack(pooled)


class XVector(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.pool, self.out = nn.GRU(5, 8, batch_first=True), StatsPool(), nn.Linear(16, 4)

    def forward(self, x, lengths):
        return self.out(self.pool(self.rnn(x)[0], lengths))


model = XVector()
ema = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9))
optimizer = torch.optim.NAdam(model.parameters(), 3e-3)
for x, n, y in zip(frames, lengths, speaker):
    model.zero_grad()
    F.cross_entropy(model(x, n), y, label_smoothing=0.1).backward()
    optimizer.step()
    ema.update_parameters(model)

tensors = list([*model.parameters(), *ema.parameters()])
print("weights digest:", hashlib.sha256(b"".join(t.detach().numpy().tobytes() for t in tensors)).hexdigest()[:16])
print("weights finite:", all(t.isfinite().all() for t in tensors))
