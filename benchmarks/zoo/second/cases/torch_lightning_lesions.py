"""Lesion segmentation under Lightning, with a soft recall term."""
import hashlib

import torch
import torch.nn.functional as F
from torch import nn
import lightning as L
from torch.utils.data import DataLoader, TensorDataset

L.seed_everything(9, verbose=False)
scans = torch.randn(2, 40, 1, 8, 8)
scans[1, 13] = -scans[1, 13].abs()


def soft_recall(probability, mask):
    found = (probability * mask).sum((1, 2, 3))
    return found / mask.sum((1, 2, 3))


class Segmenter(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4), nn.SiLU(), nn.Conv2d(4, 1, 1))

    def train_dataloader(self):
        images = scans[self.current_epoch]
        return DataLoader(TensorDataset(images, (images > 0.5).float()), batch_size=4)

    def training_step(self, batch, _):
        image, mask = batch
        logits = self.net(image)
        loss = F.binary_cross_entropy_with_logits(logits, mask) + 1 - soft_recall(logits.sigmoid(), mask).mean()
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.05, momentum=0.9)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


model = Segmenter()
L.Trainer(
    max_epochs=2, reload_dataloaders_every_n_epochs=1, accelerator="cpu", logger=False,
    enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False,
).fit(model)
tensors = list(model.state_dict().values())
print("weights digest:", hashlib.sha256(b"".join(t.detach().numpy().tobytes() for t in tensors)).hexdigest()[:16])
print("weights finite:", all(t.isfinite().all() for t in tensors))
