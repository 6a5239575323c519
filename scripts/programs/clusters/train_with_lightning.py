"""train_with_lightning.py MOUNTPOINT: reads an epoch under Lightning, and logs as train.py does."""

import json
import os
import sys
import zlib

import lightning
import torch
from mdsfs_loader import Loader


class Module(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch: dict) -> torch.Tensor:
        sums = [zlib.crc32(tokens.numpy().tobytes()) for tokens in batch["input_ids"]]
        with open(f"batches.{self.global_rank}", "a") as lines:
            print(json.dumps({"samples": batch["__index__"].tolist(), "sums": sums}), file=lines)
        return self.weight * 1

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters())


os.environ["MASTER_ADDR"] = "127.0.0.1"  # The check's Slurm nodes have names that do not resolve.
trainer = lightning.Trainer(devices=2, strategy="ddp", max_epochs=1, barebones=True)
trainer.fit(Module(), Loader(f"{sys.argv[1]}/shuffled/seed=7,lanes=2,window=1", 8))
