"""Runs the training guide's code on one rank, with a tiny language model, and reports what it saw.

Its argument is a folder with `job.json`. Each rank has a mount of its own, as a node would.
"""

import json
import os
import re
import sys
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.nn.parallel import DistributedDataParallel
from transformers import LlamaConfig, LlamaForCausalLM

VOCABULARY = 64

folder = Path(sys.argv[1])
job = json.loads((folder / "job.json").read_text())
rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
mount = job["mounts"][rank]
dist.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=world)
opened = folder / f"opened.{rank}"
guide, report = {}, {}


class Stopped(Exception):
    pass


def log_opened_batches(event, arguments):
    """Through a file, since the loader's workers are other processes."""
    if event == "open" and (found := re.search(r"/(\d{10})\.safetensors$", str(arguments[0]))):
        with opened.open("a") as log:
            print(int(found[1]), file=log)


def new_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=1, **sizes))


def run(heading, without="", **names):
    guide.update(names)
    for code in job["code"][heading]:
        exec(code.replace("/mnt/corpus", mount).replace(without, ""), guide)


def train(heading, name, run_folder, stop_after=None, alone=False):
    """Runs a recipe on a new model, and reports each step's inputs under `name`."""
    steps, model = [], new_model()

    def record(_, arguments, inputs):
        if len(steps) == stop_after:
            raise Stopped
        steps.append({key: inputs[key].tolist() for key in ("input_ids", "position_ids", "labels")})
        # Every token of the corpus has an id of its own, which is too many for a tiny model.
        labels = torch.where(inputs["labels"] < 0, -100, inputs["labels"] % VOCABULARY)
        return arguments, inputs | {"input_ids": inputs["input_ids"] % VOCABULARY, "labels": labels}

    model.register_forward_pre_hook(record, with_kwargs=True)
    (folder / run_folder).mkdir(exist_ok=True)
    os.chdir(folder / run_folder)
    opened.write_text("")
    with suppress(Stopped):
        if heading == "Hugging Face's Trainer":
            run(heading, model=model)
        else:
            optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
            names = {"optimizer": optimizer, "device": "cpu"}
            if alone:
                one = SimpleNamespace(get_rank=lambda: 0, get_world_size=lambda: 1)
                wrapped = DistributedDataParallel(model, process_group=only_first)
                run(heading, "import torch.distributed as dist", model=wrapped, dist=one, **names)
            else:
                run(heading, model=DistributedDataParallel(model), **names)
    report[name] = {
        "steps": steps,
        "opened": [int(number) for number in opened.read_text().split()],
        "weights": model.lm_head.weight.flatten().tolist(),
    }
    if not alone:
        dist.barrier()


@torch.no_grad()
def leak_between_documents():
    """How far a packed row's last document moves when the ones before it are there too."""
    inputs = guide["model_inputs"](guide["Batches"](guide["TRAIN"], 8)[rank])
    row = int((inputs["position_ids"] == 1).sum(1).argmax())
    tokens, positions = (inputs[key][row : row + 1] for key in ("input_ids", "position_ids"))
    start = int((positions[0] == 1).nonzero()[-1]) - 1
    stop = int(positions[0].nonzero()[-1]) + 1
    model, tokens = new_model(), tokens % VOCABULARY
    model.config.use_cache = False
    alone = model(tokens[:, start:stop]).logits
    ways = {
        "mask": {"position_ids": positions, "attention_mask": guide["document_mask"](positions)},
        "position ids": {"position_ids": positions},
        "neither": {},
    }
    return {
        name: (model(tokens, **way).logits[:, start:stop] - alone).abs().max().item()
        for name, way in ways.items()
    }


# Without a GPU, Trainer resumes onto the device "cpu:0", which torch.load does not know.
torch.serialization.register_package(
    99, lambda storage: None, lambda storage, device: storage if device == "cpu:0" else None
)
sys.addaudithook(log_opened_batches)
only_first = dist.new_group([0])
run("The reader")
report["untrained"] = new_model().lm_head.weight.flatten().tolist()
for heading, recipe in {"A torchrun loop": "loop", "Hugging Face's Trainer": "trainer"}.items():
    train(heading, f"{recipe} unbroken", f"{recipe}-unbroken")
    train(heading, f"{recipe} stopped", recipe, stop_after=job["stop_after"])
    train(heading, f"{recipe} resumed", recipe)
report["packed_until"] = time.monotonic()
report["leaks"] = leak_between_documents()

by_length = report["by length"] = {"steps": []}
opened.write_text("")
run(
    "Batching by length",
    steps_done=0,
    train_step=lambda tokens: by_length["steps"].append(tokens.tolist()),
)
by_length["opened"] = [int(number) for number in opened.read_text().split()]

resumed = report["by length resumed"] = []
run(
    "Batching by length",
    steps_done=job["stop_after"],
    train_step=lambda tokens: resumed.append(tokens.tolist()),
)

train("A torchrun loop", "before shrinking", "shrunk", stop_after=job["stop_after"])
if rank == 0:
    train("A torchrun loop", "shrunk", "shrunk", alone=True)
    report["paths"] = {}
    for path in job["paths"]:
        batches = guide["Batches"](f"{mount}/{path}", 7)
        report["paths"][path] = [len(batch["__index__"]) for batch in batches]
    batch = load_file(job["varied"] + "/batches/2/000000/0000000000.safetensors")
    report["varied"] = {name: [str(each.dtype), each.tolist()] for name, each in batch.items()}
(folder / f"report.{rank}.json").write_text(json.dumps(report))
dist.barrier()
dist.destroy_process_group()
