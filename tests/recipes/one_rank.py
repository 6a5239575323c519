"""Runs a recipe of the training guide on one rank, with a tiny model, in the peers' Python.

It logs each step at once, since it may be killed. Under torchrun, its argument is the job as JSON.
"""

import json
import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from transformers import LlamaConfig, LlamaForCausalLM

VOCABULARY = 64

# Without a GPU, Trainer resumes onto the device "cpu:0", which torch.load does not know.
torch.serialization.register_package(
    99, lambda storage: None, lambda storage, device: storage if device == "cpu:0" else None
)


def new_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=1, **sizes))


def narrowed(inputs):
    """Every token of the corpus has an id of its own, which is too many for a tiny model."""
    ids = {name: inputs[name] for name in ("input_ids", "labels") if name in inputs}
    return inputs | {name: torch.where(x < 0, x, x % VOCABULARY) for name, x in ids.items()}


def watch(model, log, kill_at):
    """Logs each training batch, with its loss and this rank's own gradient."""
    steps = []

    def before(_, arguments, inputs):
        if model.training:
            if len(steps) == kill_at:
                dist.barrier()
                os.kill(os.getpid(), signal.SIGKILL)
            steps.append(
                {key: inputs[key].tolist() for key in ("input_ids", "position_ids", "labels")}
            )
        return arguments, narrowed(inputs)

    def after(_, arguments, output):
        if model.training:
            steps[-1]["loss"] = output.loss.item()

    model.register_forward_pre_hook(before, with_kwargs=True)
    model.register_forward_hook(after)
    model.lm_head.weight.register_hook(
        lambda grad: log(steps[-1] | {"gradient": grad.norm().item()})
    )


def lightning_module(model, report, asks_for_steps):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, inputs):
            report["last_batches"] = [*report.get("last_batches", []), self.trainer.is_last_batch]
            return self.model(**inputs).loss

        def on_validation_start(self):
            self.totals = torch.zeros(2)

        def validation_step(self, inputs):
            labels = (inputs["labels"] != -100).sum()
            self.totals += torch.stack([self.model(**inputs).loss * labels, labels])

        def on_validation_epoch_end(self):
            dist.all_reduce(self.totals)
            report["validation"] = (self.totals[0] / self.totals[1]).item()

        def configure_optimizers(self):
            if asks_for_steps:
                assert self.trainer.estimated_stepping_batches > 0
            return torch.optim.Adam(self.parameters(), lr=0.01)

    return Module()


@torch.no_grad()
def loss_and_labels(weights, path):
    """The mean loss over all of a folder's labels, and those, from one batch on one rank."""
    from mdsfs_loader import Loader, causal_lm

    model = new_model()
    model.load_state_dict(weights)
    (inputs,) = Loader(path, 10_000, rank=0, world_size=1, transform=causal_lm)
    return model(**narrowed(inputs)).loss.item(), inputs["labels"].tolist()


def main(job):
    rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    os.chdir(job["folder"])
    group = f"file://{job['folder']}/{job['name']}.group"
    dist.init_process_group("gloo", group, rank=rank, world_size=world)

    def log(entry):
        with open(f"{job['name']}.{rank}.jsonl", "a") as file:
            print(json.dumps(entry), file=file)

    model, report = new_model(), {}
    watch(model, log, job["kill_at"])
    names = {"model": model, "device": "cpu", "devices": world}
    if job["recipe"] == "loop":
        names["model"] = DistributedDataParallel(model)
        names["optimizer"] = torch.optim.Adam(model.parameters(), lr=0.01)
    elif job["recipe"] == "lightning":
        names["module"] = lightning_module(model, report, asks_for_steps=world == 1)
    for code in job["code"]:
        exec(code.replace("/mnt/corpus", job["mounts"][rank]), names)

    report["weights"] = model.lm_head.weight.flatten().tolist()
    if job["recipe"] == "loop":
        report["validation"], report["by_source"] = names["validation_loss"], names["by_source"]
    elif job["recipe"] == "trainer":
        trainer = names["trainer"]
        evaluations = [entry for entry in trainer.state.log_history if "eval_loss" in entry]
        report["validation"] = evaluations[-1]["eval_loss"]
        report["epoch"], report["rate"] = trainer.state.epoch, trainer.lr_scheduler.get_last_lr()[0]
        report["predicted_labels"] = trainer.predict(trainer.eval_dataset).label_ids.tolist()
    valid = names["VALID"].replace(job["mounts"][rank], job["spare_mount"])
    report["true_validation"], report["true_labels"] = loss_and_labels(model.state_dict(), valid)
    if job["recipe"] == "loop":
        top = job["spare_mount"]
        sources = (f"{top}/select/slice=0.9:1,sources={n}/packed/length=64" for n in range(2))
        report["true_by_source"] = [loss_and_labels(model.state_dict(), s)[0] for s in sources]
    Path(f"{job['name']}.{rank}.json").write_text(json.dumps(report))
    dist.barrier()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
