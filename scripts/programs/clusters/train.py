"""train.py MOUNTPOINT: stands in for a trainer. It runs with torch, in a folder of its own.

It writes a line for each batch, and takes no more steps than the file `allowed` says. At SIGTERM
or SIGUSR1 it reads on for a while, which needs the mount, and then saves a checkpoint and ends.
"""

import json
import os
import signal
import sys
import time
import zlib
from pathlib import Path

from mdsfs_loader import Loader

STEPS_AFTER_A_SIGNAL = 40

rank = int(os.environ.get("RANK") or os.environ.get("SLURM_PROCID", 0))
ranks = int(os.environ.get("WORLD_SIZE") or os.environ.get("SLURM_NTASKS", 1))
signals: list[str] = []
for number in (signal.SIGTERM, signal.SIGUSR1):
    signal.signal(number, lambda number, _: signals.append(signal.Signals(number).name))

mount, checkpoint = Path(sys.argv[1]), Path("checkpoint")
loader = Loader(mount / "shuffled/seed=7,lanes=2,window=1", 8, rank=rank, world_size=ranks)
saved = json.loads(checkpoint.read_text()) if checkpoint.exists() else {"step": 0}
if "data" in saved:
    loader.load_state_dict(saved["data"])

last_step = None
with open(f"batches.{rank}", "a", buffering=1) as lines:
    for step, batch in enumerate(loader, saved["step"] + 1):
        sums = [zlib.crc32(tokens.numpy().tobytes()) for tokens in batch["input_ids"]]
        line = {"samples": batch["__index__"].tolist(), "sums": sums, "direct": loader.direct}
        print(json.dumps(line), file=lines)
        while not signals and step >= int(Path("allowed").read_text()):
            time.sleep(0.1)
        if signals and last_step is None:
            last_step = step + STEPS_AFTER_A_SIGNAL
        if step == last_step:
            (mount / "status.json").read_bytes()  # No cache can answer this for the mount.
            state = {"step": step, "data": loader.state_dict(), "signals": signals}
            checkpoint.write_text(json.dumps(state))
            break
