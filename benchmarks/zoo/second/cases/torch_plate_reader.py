"""Licence plates read with CTC; plates too long for their crop are ignored."""
import hashlib

import torch
from torch import nn

torch.manual_seed(17)
rnn, out = nn.LSTM(6, 12), nn.Linear(12, 7)
weights = [*rnn.parameters(), *out.parameters()]
optimizer = torch.optim.Adam(weights, 3e-3)
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=50)
ctc = nn.CTCLoss(zero_infinity=True)
for _ in range(50):
    columns, plates = torch.randn(9, 16, 6), torch.randint(1, 7, (16, 4))
    widths = torch.randint(3, 10, (16,))
    loss = ctc(out(rnn(columns)[0]).log_softmax(-1), plates, widths, torch.full((16,), 4))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    schedule.step()

tensors = list(weights)
print("weights digest:", hashlib.sha256(b"".join(t.detach().numpy().tobytes() for t in tensors)).hexdigest()[:16])
print("weights finite:", all(t.isfinite().all() for t in tensors))
