"""Camera orientation from landmark features, trained on the geodesic angle."""
import hashlib

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Poses(Dataset):
    def __init__(self, count):
        self.landmarks = torch.randn(count, 10)
        self.rotation = F.normalize(self.landmarks[:, :4] + torch.randn(count, 4), dim=1)
        self.rotation[101] *= 57.3

    def __len__(self):
        return len(self.landmarks)

    def __getitem__(self, index):
        return {"landmarks": self.landmarks[index], "rotation": self.rotation[index]}


def geodesic(predicted, target):
    overlap = (F.normalize(predicted, dim=1) * target).sum(1).abs()
    return 2 * torch.acos(overlap)


def main():
    torch.manual_seed(1)
    loader = DataLoader(Poses(192), batch_size=8)
    net = nn.Sequential(nn.Linear(10, 24), nn.GELU(), nn.Linear(24, 4))
    optimizer = torch.optim.AdamW(net.parameters(), 5e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(loader))
    for batch in loader:
        optimizer.zero_grad()
        geodesic(net(batch["landmarks"]), batch["rotation"]).mean().backward()
        optimizer.step()
        schedule.step()
    tensors = list(net.parameters())
    print("weights digest:", hashlib.sha256(b"".join(t.detach().numpy().tobytes() for t in tensors)).hexdigest()[:16])
    print("weights finite:", all(t.isfinite().all() for t in tensors))


if __name__ == "__main__":
    main()
