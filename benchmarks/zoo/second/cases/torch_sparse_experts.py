"""Top-2 mixture of experts over sparse embeddings, with two optimizers."""
import hashlib

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(19)
table = nn.EmbeddingBag(50, 8, sparse=True)
router, experts = nn.Linear(8, 4), nn.ModuleList(nn.Linear(8, 3) for _ in range(4))
dense = [*router.parameters(), *experts.parameters()]
optimizers = [torch.optim.SparseAdam(table.parameters(), 5e-3), torch.optim.AdamW(dense, 5e-3)]
offline = torch.tensor([0, 0, 0, -torch.inf])
loads = []
for _ in range(60):
    words = torch.randint(50, (32, 4))
    h = table(words)
    logits = router(h) + offline
    top, chosen = logits.topk(2)
    gates = torch.full_like(logits, -torch.inf).scatter(1, chosen, top).softmax(1)
    mixed = torch.zeros(32, 3)
    for index, expert in enumerate(experts):
        rows = (chosen == index).any(1).nonzero()[:, 0]
        loads.append(gates[rows, index].mean().item())
        if len(rows):
            mixed = mixed.index_add(0, rows, gates[rows, index, None] * expert(h[rows]))
    F.cross_entropy(mixed, words[:, 0] % 3).backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()

tensors = list([table.weight, *dense])
print("weights digest:", hashlib.sha256(b"".join(t.detach().numpy().tobytes() for t in tensors)).hexdigest()[:16])
print("weights finite:", all(t.isfinite().all() for t in tensors))
