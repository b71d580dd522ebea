"""PyTorch's remedies, in the script's own loop, which is not run again, and inside a module."""

import pytest
from patching import assert_cured, offered, script

pytest.importorskip("torch")

PRELUDE = """\
from torch import sqrt as root
NEG = float("-inf")
labels = torch.tensor([0, 1, 2, 0, 1, 2])
criterion = nn.CrossEntropyLoss(label_smoothing=0.1)
ctc = nn.CTCLoss()
attention = nn.MultiheadAttention(3, 1, batch_first=True).requires_grad_(False)
for each in attention.parameters():
    nn.init.constant_(each, 0.1)
"""
CURED = {
    "softmax": (
        "z = h * k\np = F.softmax(z, 1)\nloss = -torch.log(p).mean()",
        1e4,
        "-z.log_softmax(dim=1).mean()",
    ),
    "gather": (
        "z = h * k\np = z.softmax(-1)\nloss = -p.gather(1, labels[:, None]).log().mean()",
        -1e4,
        "z.log_softmax(dim=-1).gather(1, labels[:, None])",
    ),
    "sigmoid": (
        "z = h * k\np = torch.sigmoid(z)\nloss = -(k * p.log() + (1 - k) * (1 - p).log()).mean()",
        300,
        "k * F.logsigmoid(z) + (1 - k) * F.logsigmoid(-z)",
    ),
    "dropout": (
        "loss = -F.dropout(h * k, 0.0).sigmoid().log().mean()",
        1e4,
        "F.logsigmoid(F.dropout(h * k, 0.0))",
    ),
    "chain": (
        "loss = (\n    (h * k)\n    .pow(2)\n    .sum(1)\n    .sqrt()\n    .mean()\n)",
        0,
        ".sum(1).clamp(min=1e-12)",
    ),
    "alias": ("d = (h * h * k).sum(1)\nloss = 2 * root(d).mean()", 0, "root(d.clamp(min=1e-12))"),
    "power": ("d = h * h * k\nloss = (d ** (1 / 3)).mean()", 0, "d.clamp(min=1e-12) ** (1 / 3)"),
    "normalise": (
        "u = h * k\nu = u / u.norm(dim=1, keepdim=True)\nloss = u[:, 0].mean()",
        0,
        "keepdim=True).clamp(min=1e-8)",
    ),
    "in place": ("u = h * k\nu /= k\nloss = u.mean()", 0, "u /= k.clamp(min=1e-8)"),
    "reflected": ("u = h * k\nloss = (u * (1 / k)).mean()", 0, "1 / k.clamp(min=1e-8)"),
    "acos": (
        "c = torch.tanh(h * k)\nloss = torch.acos(c.clamp(-1, 1)).mean()",
        1e4,
        "acos(c.clamp(-1 + 1e-6, 1 - 1e-6))",
    ),
    "exp": ("loss = torch.tanh(h * (h * k).exp()).mean()", 1e4, ".clamp(max=15.0)"),
    "logsumexp": ("loss = (h * k).exp().sum(1).log().mean()", 1e4, "(h * k).logsumexp(dim=1)"),
    "where": (
        "u = h * h * k\nlogs = u.log()\nloss = torch.where(u > 0, logs, 0.0).mean()",
        0,
        "torch.where(u > 0, u, 1.0).log()",
    ),
    "mask": (
        "s = h.masked_fill(k == 0, NEG)\nloss = s.softmax(1)[:, 0].mean()",
        0,
        "masked_fill(k == 0, -1e9)",
    ),
    "written mask": (
        "s = h * 2\ns[k[:, 0] == 0] = -torch.inf\nloss = F.softmax(s, dim=1)[:, 0].mean()",
        0,
        "= -1e9",
    ),
    "mask times 0": (
        "s = h.masked_fill((k == 0) & (labels[:3] == 0), NEG).log_softmax(1)\n"
        "loss = (s.exp() * s).mean()",
        0,
        "-1e9",
    ),
    "product of exps": (
        "e = (h * k).clamp(max=60).exp()\nloss = (e * e / (1 + e * e)).mean()",
        1e4,
        "max=15.0",
    ),
    "twins": (
        "u, m = h[1], k[1, 0].expand(3) * torch.tensor([1, 0, 1]) > 0\n"
        "loss = u[m].mean() - u[~m].mean()",
        0,
        "u[~m].sum() / max(u[~m].numel(), 1)",
    ),
    "padding": (
        "u, pad = h[:, None], k == 0\nloss = attention(u, u, u, key_padding_mask=pad)[0].mean()",
        0,
        "pad & ~pad.all(-1, keepdim=True)",
    ),
    "empty mean": (
        "loss = h.mean() + (h[1][k[1, 0].expand(3) > 0] ** 2).mean()",
        0,
        ".numel(), 1)",
    ),
    "empty loss": (
        "u = h[1:2][k[1] > 0]\nloss = F.mse_loss(u, u.detach() + 1)",
        0,
        'reduction="sum") / max(',
    ),
    "all ignored": (
        "y = labels.masked_fill(k[1] == 0, -100)\nloss = criterion(h, y)",
        0,
        'F.cross_entropy(h, y, label_smoothing=0.1, reduction="sum") / (y != -100).sum()',
    ),
    "one element": (
        "u = h[:3][torch.arange(3) < k[1] * 6]\nloss = u.std(0).mean()",
        0.1,
        "u.std(0, unbiased=u.shape[0] > 1)",
    ),
    "ctc": (
        "scores = h.expand(4, 6, 3).log_softmax(2)\n"
        "frames = (k[:, 0] * 8).long()\n"
        "loss = ctc(scores, torch.ones(6, 2).long(), frames, torch.full((6,), 2))",
        0.25,
        "nn.CTCLoss(zero_infinity=True)",
    ),
    "half": (
        "u = (h * k).half()\nloss = u.pow(2).mean(1).sqrt().float().mean()",
        3000,
        "u.float().pow(2)",
    ),
    "autocast": (
        "u = h * k\nwith torch.autocast('cpu', torch.float16):\n    s = u @ u.T\n"
        "loss = s.float().softmax(1)[:, 0].mean()",
        3000,
        "torch.autocast(u.device.type, enabled=False)(torch.matmul)(u.float(), u.T.float())",
    ),
}
PLACES = [(name, "loop") for name in CURED]
PLACES += [(name, "module") for name in ("softmax", "chain", "in place", "ctc")]


@pytest.mark.parametrize(("name", "where"), PLACES)
def test_spellings(name, where):
    body, trigger, expected = CURED[name]
    assert_cured(script("torch", body, trigger, where=where, imports=PRELUDE), expected)


def test_a_masked_target_gets_no_patch():
    body = "loss = criterion(h.masked_fill((k == 0) & (torch.arange(3) == 1), NEG), labels)"
    diagnosis, _ = offered(script("torch", body, 0, where="loop", imports=PRELUDE))
    assert (diagnosis.cause, diagnosis.patch) == ("infeasible", None)


def test_a_score_that_has_been_overwritten_is_not_used():
    body = "h = h * k\nh = h.softmax(1)\nloss = -h.log().mean()"
    assert_cured(script("torch", body, 1e4, where="loop"), "h.clamp(min=1e-12).log()")
