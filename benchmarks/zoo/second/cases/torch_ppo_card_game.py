"""PPO updates for a card game with illegal moves."""
import hashlib

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(5)
UPDATES, N, MOVES = 24, 16, 6
obs = torch.randn(UPDATES, N, 10)
action = torch.randint(MOVES, (UPDATES, N))
legal = (torch.rand(UPDATES, N, MOVES) < 0.6) | F.one_hot(action, MOVES).bool()
old_logp = -legal.sum(-1).float().log()
old_logp[14, 9] = -1e4
advantage, returns = torch.randn(UPDATES, N), obs[..., 0]
advantage[14, 9] = -0.7


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(10, 32), nn.Tanh())
        self.policy, self.value = nn.Linear(32, MOVES), nn.Linear(32, 1)

    def forward(self, x, allowed):
        h = self.body(x)
        logits = self.policy(h).masked_fill(~allowed, float("-inf"))
        return torch.distributions.Categorical(logits=logits, validate_args=False), self.value(h)[:, 0]


agent = Agent()
optimizer = torch.optim.Adam(agent.parameters(), 1e-3, eps=1e-5)
for t in range(UPDATES):
    dist, value = agent(obs[t], legal[t])
    ratio = (dist.log_prob(action[t]) - old_logp[t]).exp()
    surrogate = torch.min(ratio * advantage[t], ratio.clamp(0.8, 1.2) * advantage[t])
    loss = -surrogate.mean() + F.mse_loss(value, returns[t]) - 0.01 * dist.entropy().mean()
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
    optimizer.step()

tensors = list(agent.parameters())
print("weights digest:", hashlib.sha256(b"".join(t.detach().numpy().tobytes() for t in tensors)).hexdigest()[:16])
print("weights finite:", all(t.isfinite().all() for t in tensors))
