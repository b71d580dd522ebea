"""A plain loop that knows nothing of nanguard. One recording is silent, and ruins the weights.

Compare `python examples/silent_clip.py` with `nanguard run examples/silent_clip.py`.
"""

import torch
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
clips, labels = torch.randn(512, 64), torch.randint(4, (512,))
clips[148] = 0

model = torch.nn.Linear(33, 4)
optimizer = torch.optim.Adam(model.parameters())
for audio, label in DataLoader(TensorDataset(clips, labels), batch_size=16, shuffle=True):
    power = torch.fft.rfft(audio).abs().square()
    loss = torch.nn.functional.cross_entropy(model(torch.log(power)), label)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print("weights finite:", bool(model.weight.isfinite().all()))
