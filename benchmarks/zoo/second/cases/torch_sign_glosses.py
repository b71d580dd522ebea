"""Sign-language glosses from video features, with speed augmentation in the collate function."""
import hashlib

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

torch.manual_seed(21)
clips = [(torch.randn(16 + i % 7, 6), torch.randperm(8)[:4] + 1) for i in range(80)]
clips[37] = (clips[37][0][:6], clips[37][1])


def collate(samples):
    videos, glosses = [video[::2] for video, _ in samples], [gloss for _, gloss in samples]
    return pad_sequence(videos), torch.cat(glosses), [len(v) for v in videos], [len(g) for g in glosses]


model = nn.Sequential(nn.TransformerEncoderLayer(6, 2, 12), nn.Linear(6, 9), nn.LogSoftmax(-1))
optimizer = torch.optim.Adamax(model.parameters(), 5e-3)
for video, glosses, frames, lengths in DataLoader(clips, batch_size=4, collate_fn=collate):
    per_clip = F.ctc_loss(model(video), glosses, frames, lengths, reduction="none")
    optimizer.zero_grad()
    per_clip.mean().backward()
    optimizer.step()

tensors = list(model.parameters())
print("weights digest:", hashlib.sha256(b"".join(t.detach().numpy().tobytes() for t in tensors)).hexdigest()[:16])
print("weights finite:", all(t.isfinite().all() for t in tensors))
