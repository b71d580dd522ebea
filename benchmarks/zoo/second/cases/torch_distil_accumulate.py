"""Distillation from cached teacher probabilities, with gradient accumulation."""
import hashlib

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(3)
ACCUMULATE = 3
inputs = torch.randn(48, 4, 8)
teacher = torch.softmax(inputs @ torch.randn(8, 5) * 0.4, -1)
teacher[22, 2] = torch.tensor([0.0, 0.25, 0.5, 0.125, 0.125])
student = nn.Sequential(nn.Linear(8, 12), nn.Tanh(), nn.Dropout(0.1), nn.Linear(12, 5))
optimizer = torch.optim.SGD(student.parameters(), 0.1, momentum=0.9)


def divergence(logits, soft):
    log_student = F.log_softmax(logits, dim=-1)
    log_teacher = soft.log()
    return (soft * (log_teacher - log_student)).sum(-1).mean()


for index, (x, soft) in enumerate(zip(inputs, teacher)):
    loss = divergence(student(x), soft) / ACCUMULATE
    loss.backward()
    if (index + 1) % ACCUMULATE == 0:
        nn.utils.clip_grad_norm_(student.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad(set_to_none=True)

tensors = list(student.parameters())
print("weights digest:", hashlib.sha256(b"".join(t.detach().numpy().tobytes() for t in tensors)).hexdigest()[:16])
print("weights finite:", all(t.isfinite().all() for t in tensors))
