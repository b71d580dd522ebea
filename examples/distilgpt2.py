"""Fine-tunes distilgpt2 twice on data with one corrupt batch: without a guard, and with one.

    pip install ".[torch,transformers]"
    python examples/distilgpt2.py

Downloads distilbert/distilgpt2 (350 MB), and runs on a CPU.
"""

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

import nanguard
from nanguard.backends.torch import Guard

MODEL = "distilbert/distilgpt2"
BATCHES = [
    ["The harbour report says the wind is light.", "The harbour report says the tide is low."],
    ["The harbour report says the fog has lifted.", "The harbour report says the sea is calm."],
    ["The harbour report says the ferry is late.", ""],  # a document that lost its text
    ["The harbour report says the swell is rising.", "The harbour report says the sky is clear."],
    ["The harbour report says the wind is strong.", "The harbour report says the tide is high."],
]
HELD_OUT = ["The harbour report says the sea is rough."]

tokenizer = AutoTokenizer.from_pretrained(MODEL)
tokenizer.pad_token = tokenizer.eos_token


def encode(texts):
    encoded = tokenizer(texts, padding=True, return_tensors="pt")
    return encoded["input_ids"], encoded["attention_mask"]


def document_loss(model, tokens, mask):
    """Gives each document the same weight, however long it is."""
    logits = model(tokens).logits[:, :-1]
    losses = F.cross_entropy(logits.transpose(1, 2), tokens[:, 1:], reduction="none")
    return ((losses * mask[:, 1:]).sum(dim=1) / mask[:, 1:].sum(dim=1)).mean()


@torch.no_grad()
def evaluate(model):
    return document_loss(model.eval(), *encode(HELD_OUT)).item()


def fine_tune(guard=None):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)

    def train_step(tokens, mask):
        optimizer.zero_grad()
        loss = document_loss(model, tokens, mask)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.item()

    if guard is not None:
        guard.protect(optimizer, model)
        train_step = guard.watch(train_step)

    before = evaluate(model)
    model.train()
    for step, texts in enumerate(BATCHES):
        print(f"  step {step}: loss {train_step(*encode(texts)):.3f}", flush=True)
    print(f"  held-out loss: {before:.3f} before, {evaluate(model):.3f} after")
    print(f"  weights finite: {nanguard.scan(model).finite}")


if __name__ == "__main__":
    print("without nanguard")
    fine_tune()
    print("with nanguard")
    fine_tune(Guard())
