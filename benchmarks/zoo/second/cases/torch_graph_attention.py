"""Dense graph attention over small molecules."""
import hashlib

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(11)
ATOMS = 7
atoms = torch.randn(24, 5, ATOMS, 6)
ring = torch.eye(ATOMS).roll(1, 0)
bonds = (ring + ring.T).repeat(24, 5, 1, 1)
bonds[15, 2, 4, :] = bonds[15, 2, :, 4] = 0
solubility = atoms[..., 0].mean(-1) + 1


class GraphAttention(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.project, self.pair = nn.Linear(inputs, outputs), nn.Linear(outputs, 2)

    def forward(self, x, adjacency):
        h = self.project(x)
        source, target = self.pair(h).unbind(-1)
        energy = F.leaky_relu(source[:, :, None] + target[:, None, :], 0.2)
        energy = torch.where(adjacency > 0, energy, -torch.inf)
        attention = F.softmax(energy, dim=-1)
        return F.elu(attention @ h)


layers = nn.ModuleList([GraphAttention(6, 8), GraphAttention(8, 1)])
optimizer = torch.optim.Adam(layers.parameters(), 5e-3, weight_decay=5e-4)
for h, adjacency, y in zip(atoms, bonds, solubility):
    for layer in layers:
        h = layer(h, adjacency)
    optimizer.zero_grad()
    F.smooth_l1_loss(h.mean((1, 2)), y).backward()
    optimizer.step()

tensors = list(layers.parameters())
print("weights digest:", hashlib.sha256(b"".join(t.detach().numpy().tobytes() for t in tensors)).hexdigest()[:16])
print("weights finite:", all(t.isfinite().all() for t in tensors))
