"""Essay scoring with a tiny BERT under the transformers Trainer."""
import hashlib

import torch
from torch import nn
import tempfile
from torch.utils.data import SequentialSampler
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

torch.manual_seed(8)
essays = [
    {"input_ids": torch.randint(1, 40, (10,)), "attention_mask": (torch.arange(10) < 6 + i % 5).long(), "labels": 1 + i % 3 / 2}
    for i in range(56)
]
essays[26]["labels"] = float("nan")


class InOrderTrainer(Trainer):
    def _get_train_sampler(self, *args, **kwargs):
        return SequentialSampler(self.train_dataset)


config = BertConfig(
    vocab_size=40, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32,
    max_position_embeddings=16, num_labels=1,
)
model = BertForSequenceClassification(config)
with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder, per_device_train_batch_size=4, num_train_epochs=1, learning_rate=1e-3, use_cpu=True,
        save_strategy="no", report_to="none", disable_tqdm=True, seed=8,
    )
    InOrderTrainer(model=model, args=arguments, train_dataset=essays).train()

tensors = list(model.parameters())
print("weights digest:", hashlib.sha256(b"".join(t.detach().numpy().tobytes() for t in tensors)).hexdigest()[:16])
print("weights finite:", all(t.isfinite().all() for t in tensors))
