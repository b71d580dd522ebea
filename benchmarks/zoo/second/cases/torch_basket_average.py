"""Average of item vectors weighted by quantity, with a fallback for empty baskets."""
import hashlib

import torch
from torch import nn

torch.manual_seed(14)
items = torch.randint(30, (26, 10, 5))
quantity = torch.randint(1, 4, (26, 10, 5)).float()
quantity[16, 7] = 0
churned = (items[..., 0] % 2).float()


class Churn(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(30, 8), nn.Linear(8, 1)
        self.no_basket = nn.Parameter(torch.zeros(8))

    def forward(self, items, quantity):
        total = quantity.sum(1, keepdim=True)
        summed = torch.einsum("bi,bid->bd", quantity, self.table(items))
        average = summed / total
        basket = torch.where(total > 0, average, self.no_basket)
        return self.head(basket).squeeze(1)


def train_epoch(model, optimizer, criterion):
    for ids, counts, label in zip(items, quantity, churned):
        optimizer.zero_grad()
        criterion(model(ids, counts), label).backward()
        nn.utils.clip_grad_value_(model.parameters(), 1.0)
        optimizer.step()


model = Churn()
train_epoch(model, torch.optim.Adagrad(model.parameters(), 0.05), nn.BCEWithLogitsLoss())
tensors = list(model.parameters())
print("weights digest:", hashlib.sha256(b"".join(t.detach().numpy().tobytes() for t in tensors)).hexdigest()[:16])
print("weights finite:", all(t.isfinite().all() for t in tensors))
