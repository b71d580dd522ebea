"""A GAN for vibration spectra."""
import hashlib

import torch
from torch import nn

torch.manual_seed(2)
spectra = torch.randn(22, 12, 6) * 0.5 + 1
spectra[9, 3] *= 9000
spectra[9, 4] = -spectra[9, 3]
generator = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 6))
critic = nn.Sequential(nn.Linear(6, 16, bias=False), nn.Linear(16, 1), nn.Sigmoid())
opt_g = torch.optim.Adam(generator.parameters(), 2e-3, betas=(0.5, 0.999))
opt_d = torch.optim.Adam(critic.parameters(), 2e-3, betas=(0.5, 0.999))

for real in spectra:
    fake = generator(torch.randn(len(real), 4))
    opt_d.zero_grad()
    real_term = torch.log(critic(real))
    fake_term = torch.log(1 - critic(fake.detach()))
    d_loss = -(real_term + fake_term).mean()
    d_loss.backward()
    opt_d.step()

    opt_g.zero_grad()
    g_loss = -torch.log(critic(fake)).mean()
    g_loss.backward()
    opt_g.step()

tensors = list([*generator.parameters(), *critic.parameters()])
print("weights digest:", hashlib.sha256(b"".join(t.detach().numpy().tobytes() for t in tensors)).hexdigest()[:16])
print("weights finite:", all(t.isfinite().all() for t in tensors))
