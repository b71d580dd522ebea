"""Faults that people report. Each step marks the line to blame with `# here`."""

import inspect
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import nanguard

BATCH, WIDTH, ROW = 6, 4, 2
INF = math.inf
FAULTS = []


def fault(cause, phase="forward", rows=(ROW,), op=None):
    """`rows=None` means that none may be named; `...` that they are not checked."""

    def register(step):
        FAULTS.append(pytest.param(step, cause, phase, rows, op, id=step.__name__))
        return step

    return register


def at_row(value, others=1.0):
    column = torch.full((BATCH, 1), others)
    column[ROW] = value
    return column


def labels():
    return torch.arange(BATCH) % WIDTH


def tokens(hidden, length=3):
    return hidden[:, None] * torch.linspace(1, 2, length)[:, None]


def padding(length=3):
    """Every row has some padding, and one has nothing else."""
    mask = torch.zeros(BATCH, length, dtype=torch.bool)
    mask[:, -1] = True
    mask[ROW] = True
    return mask


@fault("domain", op="log")
def log_of_a_negative(h):
    return (h.abs() * at_row(-1)).log().mean()  # here


@fault("domain", op="sqrt")
def sqrt_in_place_on_a_view(h):
    values = h.abs() * at_row(-1)
    values[:, 1].sqrt_()  # here
    return values.sum()


@fault("domain", op="acos")
def angle_of_a_cosine_above_one(h):
    cosine = h.tanh() * at_row(0) + at_row(1.0000002, 0.0)
    return torch.acos(cosine).mean()  # here


@fault("domain", op="pow")
def fractional_power_of_a_negative(h):
    return ((h.abs() * at_row(-1)) ** 2.2).mean()  # here


@fault("domain", op="logit")
def logit_above_one(h):
    return torch.logit(h.sigmoid() + at_row(1, 0.0)).mean()  # here


@fault("domain")
def kl_div_given_log_probabilities_as_target(h):
    target = torch.full_like(h, 0.25) * at_row(-1)
    return F.kl_div(h.log_softmax(1), target, reduction="batchmean")  # here


@fault("domain")
def normal_with_a_negative_scale(h):
    normal = torch.distributions.Normal(h, h.exp() * at_row(-1), validate_args=False)
    return -normal.log_prob(torch.zeros_like(h)).mean()  # here


@fault("domain", rows=...)
def logdet_of_a_negative_determinant(h):
    matrix = torch.diag(h[0].abs() * torch.tensor([-1.0, 1, 1, 1]))
    return torch.logdet(matrix)  # here


@fault("singularity", op="log")
def log_of_a_softmax_behind_a_mask(h):
    scores = tokens(h) @ tokens(h).mT + torch.full((3, 3), -INF).triu(1)
    mixed = (scores.softmax(-1) @ tokens(h)).mean(1)
    probabilities = (mixed * at_row(1e5)).softmax(-1)
    return -torch.log(probabilities).mean()  # here


@fault("singularity", op="log")
def entropy_of_a_certain_policy(h):
    policy = (h * at_row(1e5)).softmax(-1)
    return (policy * policy.log()).sum(-1).mean()  # here


@fault("singularity", op="log")
def hand_written_binary_cross_entropy(h):
    p = torch.sigmoid(h.abs() * at_row(1e5))
    return -torch.log(1 - p).mean()  # here


@fault("singularity", op="div")
def normalising_a_zero_vector(h):
    h = h * at_row(0)
    return (h / h.norm(dim=1, keepdim=True)).sum()  # here


@fault("singularity", op="div")
def percentage_error_of_a_zero_target(h):
    target = at_row(0).expand(BATCH, WIDTH)
    return ((h - target) / target).abs().mean()  # here


@fault("singularity", op="div")
def dice_of_an_empty_mask(h):
    predicted, truth = h.sigmoid() * at_row(0), at_row(0).expand(BATCH, WIDTH)
    return (2 * (predicted * truth).sum(1) / (predicted.sum(1) + truth.sum(1))).mean()  # here


@fault("singularity", op="div")
def min_max_scaling_of_a_constant(h):
    h = h * at_row(0)
    low, high = h.amin(1, keepdim=True), h.amax(1, keepdim=True)
    return (h - low).div_(high - low).mean()  # here


@fault("singularity", op="rsqrt")
def rms_norm_without_epsilon(h):
    h = h * at_row(0)
    return (h * h.pow(2).mean(-1, keepdim=True).rsqrt()).sum()  # here


@fault("singularity", op="layer_norm")
def layer_norm_without_epsilon(h):
    return F.layer_norm(h * at_row(0), (WIDTH,), eps=0).sum()  # here


@fault("singularity")
def normalize_in_half_precision(h):
    return F.normalize((h * at_row(0)).half()).float().sum()  # here


@fault("singularity", op="log")
def tanh_squashed_action(h):
    action = torch.tanh(h.abs() * at_row(1e4))
    return torch.log(1 - action.pow(2)).sum(1).mean()  # here


@fault("singularity", "backward", op="sqrt")
def distance_of_identical_points(h):
    squared = (h * at_row(0)).pow(2).sum(1)
    return squared.sqrt().mean()  # here


@fault("singularity", "backward", op="pow")
def focal_weight_at_certainty(h):
    return ((h.sigmoid() * at_row(0)) ** 0.5).mean()  # here


@fault("singularity", "backward", op="acos")
def angle_of_parallel_vectors(h):
    cosine = (h.tanh() * at_row(0) + at_row(1, 0.0)).clamp(-2, 2)
    return cosine.acos().mean()  # here


@fault("singularity", "backward", op="sqrt")
def statistics_pooling_of_silence(h):
    return (h * at_row(0)).var(1).sqrt().mean()  # here


@fault("singularity", "backward", rows=...)
def eigenvectors_of_repeated_eigenvalues(h):
    matrix = torch.eye(WIDTH) + 0 * (h.T @ h)
    return torch.linalg.eigh(matrix).eigenvectors.cumsum(0).sum()  # here


@fault("singularity", "backward", rows=...)
def singular_vectors_of_a_degenerate_matrix(h):
    return torch.linalg.svd(h[:WIDTH] * 0 + torch.eye(WIDTH)).U.cumsum(0).sum()  # here


@fault("singularity", "backward", op="sqrt")
def magnitude_of_a_silent_spectrum(h):
    spectrum = torch.fft.rfft(h * at_row(0))
    return torch.sqrt(spectrum.real**2 + spectrum.imag**2).mean()  # here


@fault("singularity", "backward", op="sqrt")
def gradient_penalty_at_a_zero_gradient(h):
    (gradient,) = torch.autograd.grad((h**2 * at_row(0)).sum(), h, create_graph=True)
    norm = torch.sqrt(gradient.pow(2).sum(1))  # here
    return (norm - 1).pow(2).mean()


@fault("singularity", "backward", op="pow")
def second_derivative_at_zero(h):
    h = h.abs() * at_row(0)
    energy = (h**1.5).sum()  # here
    (force,) = torch.autograd.grad(energy, h, create_graph=True)
    return force.sum()


@fault("singularity", "backward", op="sqrt")
def checkpointed_sqrt(h):
    def block(values):
        return values.sqrt()  # here

    return checkpoint(block, h.abs() * at_row(0), use_reentrant=False).sum()


@fault("singularity", "backward", op="sqrt")
def reentrant_checkpointed_sqrt(h):
    def block(values):
        return values.sqrt()  # here

    return checkpoint(block, h.abs() * at_row(0), use_reentrant=True).sum()


@fault("singularity", "backward", op="sqrt")
def derivative_of_an_update_to_a_slice(h):
    values = h.abs() * at_row(0)
    values[:, :2].sqrt_()  # here
    return values.sum()


@fault("singularity", "backward", op="pow")
def derivative_of_a_power_in_place(h):
    values = h.abs() * at_row(0)
    values.pow_(0.5)  # here
    return values.sum()


@fault("overflow", op="exp")
def variance_of_a_vae(h):
    log_variance = h.abs() * at_row(1e4)
    return (1 + log_variance - log_variance.exp()).sum()  # here


@fault("overflow", op="exp")
def hand_written_softmax(h):
    weights = torch.exp(h.abs() * at_row(1e4))  # here
    return F.nll_loss((weights / weights.sum(1, keepdim=True)).log(), labels())


@fault("overflow", op="exp")
def poisson_loss_of_a_large_rate(h):
    return F.poisson_nll_loss(h.abs() * at_row(1e4), torch.ones_like(h))  # here


@fault("overflow", op="mse_loss")
def squared_error_of_a_sentinel(h):
    return F.mse_loss(h, at_row(1e30).expand(BATCH, WIDTH))  # here


@fault("overflow", op="matmul")
def linear_under_autocast(h):
    with torch.autocast("cpu", torch.float16):
        h = F.linear(h.sign() * at_row(6e4), torch.full((WIDTH, WIDTH), 3.0).triu())  # here
    return h.float().mean()


@fault("overflow", op="to")
def cast_to_half(h):
    return (h.sign() * at_row(1e6)).half().float().mean()  # here


@fault("overflow", op="matmul")
def attention_scores_in_half(h):
    states = tokens(h.sign() * at_row(300)).half()
    scores = states @ states.mT  # here
    scores = scores.masked_fill(torch.ones(3, 3, dtype=torch.bool).triu(1), -INF)
    return (scores.softmax(-1) @ states).float().sum()


@fault("overflow", op="scaled_dot_product_attention")
def fused_attention_of_huge_states(h):
    states = tokens(h.sign() * at_row(1e20))[:, None]
    mask = torch.full((3, 3), -INF).triu(1)
    return F.scaled_dot_product_attention(states, states, states, mask).sum()  # here


@fault("overflow", op="sum")
def sum_in_half(h):
    return (h.sigmoid() * 0 + at_row(3e4)).half().sum(1).float().mean()  # here


@fault("overflow", op="cumprod")
def running_product(h):
    return (h.sigmoid() + at_row(1e12)).cumprod(1).mean()  # here


@fault("overflow", op="convolution")
def convolution_in_half(h):
    signal = (h.sigmoid() + at_row(5e4)).half()[:, None]
    features = F.conv1d(signal, torch.ones(3, 1, 2).half())  # here
    return F.batch_norm(features.float(), None, None, training=True).sum()


@fault("overflow")
def recurrence_written_into_a_buffer(h):
    states = torch.empty(BATCH, 80, WIDTH)
    state = h
    for time in range(80):
        state = state * at_row(10.0)  # here
        states[:, time] = state
    return states.mean()


class Softplus(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return F.softplus(x)

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        power = x.exp()  # here
        return gradient * power / (1 + power)


@fault("overflow", "backward", op="exp")
def custom_backward(h):
    return Softplus.apply(h.abs() * at_row(1e4)).mean()


custom_backward.marked_in = Softplus


class Foreign(torch.autograd.Function):
    """Computes outside PyTorch, as an extension's kernel does."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        result = torch.empty_like(x)
        with np.errstate(all="ignore"):
            np.sqrt(x.detach().numpy().ravel(), out=result.view(-1).numpy())
        return result

    @staticmethod
    def backward(ctx, gradient):
        with np.errstate(all="ignore"):
            slope = 0.5 / np.sqrt(ctx.saved_tensors[0].detach().numpy())
            return torch.from_numpy(gradient.numpy() * slope)


@fault("unknown", op="Foreign")
def foreign_kernel(h):
    return Foreign.apply(h.abs() * at_row(-1)).mean()  # here


@fault("unknown", "backward", op="Foreign")
def foreign_derivative(h):
    return Foreign.apply(h.abs() * at_row(0)).mean()  # here


@fault("domain", op="log")
def fault_before_a_foreign_kernel(h):
    values = (h.abs() * at_row(-1)).log()  # here
    return Foreign.apply(values.abs()).mean()


@fault("empty-reduction", rows=None, op="mean")
def mean_of_an_empty_selection(h):
    return h[h > 1e9].mean()  # here


@fault("empty-reduction", rows=None, op="smooth_l1_loss")
def box_loss_without_positives(h):
    positive = labels() > 99
    return F.smooth_l1_loss(h[positive], torch.zeros_like(h)[positive])  # here


@fault("empty-reduction", rows=None, op="cross_entropy")
def every_label_ignored(h):
    return F.cross_entropy(h, torch.full((BATCH,), -100))  # here


@fault("empty-reduction", rows=None)
def every_label_ignored_with_smoothing(h):
    return F.cross_entropy(h, torch.full((BATCH,), -100), label_smoothing=0.1)  # here


@fault("empty-reduction", rows=None)
def every_pixel_ignored(h):
    return F.cross_entropy(h.view(BATCH, 2, 2, 1), torch.full((BATCH, 2, 1), -100))  # here


@fault("empty-reduction", rows=None)
def only_classes_of_weight_zero(h):
    weight = torch.tensor([0.0, 1, 1, 1])
    return F.cross_entropy(h, torch.zeros(BATCH, dtype=torch.long), weight)  # here


@fault("empty-reduction", rows=..., op="std")
def deviation_of_one_sample(h):
    advantage = h[:1, 0]
    return (advantage / (advantage.std() + 1e-8)).sum()  # here


@fault("empty-reduction", op="div")
def mean_pooling_of_an_empty_text(h):
    keep = (~padding()).float()[..., None]
    return ((tokens(h) * keep).sum(1) / keep.sum(1)).mean()  # here


@fault("empty-reduction", rows=None, op="div")
def masked_loss_with_nothing_valid(h):
    valid = labels() > 99
    return (h.pow(2).sum(1) * valid).sum() / valid.sum()  # here


@fault("empty-reduction", rows=None)
def nanmean_of_nothing(h):
    return (h + torch.full_like(h, math.nan)).nanmean()  # here


@fault("all-masked", op="softmax")
def softmax_of_a_masked_row(h):
    scores = tokens(h).sum(-1).masked_fill(padding(), -INF)
    return scores.softmax(-1).pow(2).sum()  # here


@fault("all-masked", op="softmax")
def softmax_masked_by_assignment(h):
    scores = tokens(h).sum(-1)
    scores[padding()] = -INF
    return scores.softmax(-1).pow(2).sum()  # here


@fault("all-masked", op="softmax")
def softmax_masked_by_the_log_of_a_mask(h):
    scores = tokens(h).sum(-1) + (~padding()).float().log()
    return scores.softmax(-1).pow(2).sum()  # here


@fault("all-masked", op="softmax")
def multi_head_attention_of_an_empty_text(h):
    attention, states = nn.MultiheadAttention(WIDTH, 2, batch_first=True), tokens(h)
    return attention(states, states, states, key_padding_mask=padding())[0].sum()  # here


@fault("all-masked", op="softmax")
def multi_head_attention_with_time_first(h):
    attention, states = nn.MultiheadAttention(WIDTH, 2), tokens(h).transpose(0, 1)
    return attention(states, states, states, key_padding_mask=padding())[0].sum()  # here


@fault("all-masked")
def no_legal_action(h):
    logits = h[:, :3].masked_fill(padding(), -INF)
    policy = torch.distributions.Categorical(logits=logits, validate_args=False)  # here
    return -policy.log_prob(torch.zeros(BATCH, dtype=torch.long)).mean()


@fault("all-masked")
def max_pooling_of_an_empty_text(h):
    pooled = tokens(h).masked_fill(padding()[..., None], -INF).max(1).values  # here
    return (pooled @ torch.randn(WIDTH, 2)).sum()


@fault("all-masked")
def cross_entropy_with_every_class_masked(h):
    logits = h[:, :3].masked_fill(padding(), -INF)
    return F.cross_entropy(logits, torch.zeros(BATCH, dtype=torch.long))  # here


@fault("masked-branch", "backward", op="log")
def where_hides_a_log(h):
    values = h.abs() * at_row(0)
    return torch.where(values > 0, values.log(), 0.0).sum()  # here


@fault("masked-branch", "backward", op="sqrt")
def where_hides_a_sqrt(h):
    values = h.abs() * at_row(-1)
    return torch.where(values > 0, values.sqrt(), values).sum()  # here


@fault("masked-branch", "backward", op="div")
def nan_to_num_hides_a_quotient(h):
    h = h * at_row(0)
    return torch.nan_to_num(h.sin() / h).sum()  # here


@fault("masked-branch", "backward", op="div")
def assignment_hides_a_quotient(h):
    h = h * at_row(0)
    ratio = h.sin() / h  # here
    ratio[ratio != ratio] = 1
    return ratio.sum()


@fault("masked-branch", "backward", op="exp")
def indexing_hides_an_exp(h):
    growth = (h.abs() * at_row(1e4)).exp()  # here
    return growth[growth.isfinite()].sum()


@fault("infeasible", op="cross_entropy")
def target_among_the_masked_classes(h):
    banned = torch.zeros(BATCH, WIDTH, dtype=torch.bool)
    banned[:, 3] = True
    target = torch.zeros(BATCH, dtype=torch.long)
    target[ROW] = 3
    return F.cross_entropy(h.masked_fill(banned, -INF), target)  # here


@fault("infeasible", op="ctc_loss")
def too_few_frames(h):
    frames, text = torch.full((BATCH,), 3), torch.tensor([[1, 1]] * BATCH)
    frames[ROW] = 2
    scores = tokens(h).transpose(0, 1).log_softmax(-1)
    return F.ctc_loss(scores, text, frames, torch.full((BATCH,), 2))  # here


@fault("infeasible", op="ctc_loss")
def too_few_frames_for_joined_labels(h):
    counts = [4 if row == ROW else 1 for row in range(BATCH)]
    scores = tokens(h).transpose(0, 1).log_softmax(-1)
    return F.ctc_loss(scores, torch.ones(sum(counts)).long(), [3] * BATCH, counts)  # here


def marked_line(step):
    lines, first = inspect.getsourcelines(getattr(step, "marked_in", step))
    return next(first + index for index, line in enumerate(lines) if line.endswith("# here\n"))


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize(("step", "cause", "phase", "rows", "op"), FAULTS)
def test_the_fault_is_explained(step, cause, phase, rows, op, caplog):
    torch.manual_seed(0)
    model = nn.Linear(5, WIDTH)

    def train(batch):
        step(model(batch)).backward()

    found = nanguard.explain(train, torch.randn(BATCH, 5))

    assert not caplog.records, "the tracer failed"
    assert found is not None
    assert (found.cause, found.line, found.phase) == (cause, marked_line(step), phase), str(found)
    assert found.file.endswith("test_torch_recorder_faults.py")
    assert op is None or found.op == op, str(found)
    assert rows is ... or found.rows == (rows and list(rows)), str(found)
