"""Imports the peers once, then forks new readers for each job on standard input, and times them."""

import atexit
import gc
import json
import multiprocessing
import os
import re
import sys
import threading
import time
import traceback
from pathlib import Path

import numpy as np

from scripts.benchmark import loaders, readers
from scripts.benchmark.runs import cpu_seconds

DEADLINE = 300


def _cpu_seconds() -> float:
    """With that of the workers, whether they have ended or not."""
    return cpu_seconds(os.getpid()) + sum(os.times()[2:4])


def _own_mib() -> float:
    return int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def _consume(samples) -> list[int]:
    return [int(tokens.sum()) for tokens in samples]


def _consume_paced(samples, rate: float) -> list[int]:
    """A training step follows each batch, so that time lost in waiting is never made up."""
    sums = []
    for tokens in samples:
        sums.append(int(tokens.sum()))
        if len(sums) % 256 == 0:
            time.sleep(256 / rate)
    return sums


def _consume_batches(batches, peaks: list[float] | None) -> np.ndarray:
    checksums = bytearray()
    for batch in batches:
        checksums += batch.data
        if peaks is not None:
            peaks.append(_own_mib())
    return np.frombuffer(checksums, np.uint32)


def _read(job: dict, rank: int, barrier, pipe) -> None:
    atexit._clear()
    try:
        memory = _own_mib()
        module = readers if hasattr(readers, job["reader"]) else loaders
        samples = getattr(module, job["reader"])(rank, job["readers"], **job["arguments"])
        barrier.wait(DEADLINE)
        barrier.wait(DEADLINE)
        cpu, start = _cpu_seconds(), time.monotonic()
        peaks = [] if job["peak"] else None
        if module is loaders:
            sums = _consume_batches(samples, peaks)
        else:
            sums = _consume_paced(samples, job["pace"]) if job["pace"] else _consume(samples)
        end, cpu = time.monotonic(), _cpu_seconds() - cpu
        result = {
            "start": start,
            "end": end,
            "cpu": cpu,
            "memory": max(peaks or [_own_mib()]) - memory,
        }
        barrier.wait(DEADLINE)  # Or sending the sums would slow those who still read.
        pipe.send(result | {"sums": np.asarray(sums, np.uint64).tolist()})
    except BaseException:
        barrier.abort()
        pipe.send({"error": traceback.format_exc()})
    finally:
        for worker in multiprocessing.active_children():
            worker.kill()
        atexit._run_exitfuncs()  # mosaicml-streaming frees its shared memory there.
        os._exit(0)


def _run(job: dict, say) -> None:
    forking = multiprocessing.get_context("fork")
    barrier = forking.Barrier(job["readers"] + 1)
    children = []
    for rank in range(job["readers"]):
        ours, theirs = forking.Pipe(duplex=False)
        child = forking.Process(target=_read, args=(job, rank, barrier, theirs))
        child.start()
        theirs.close()
        children.append((child, ours))

    def meet(word: str) -> None:
        try:
            barrier.wait(DEADLINE)
        except threading.BrokenBarrierError:
            word = "failed"
        say(word)

    meet("ready")
    sys.stdin.readline()
    meet("started")
    meet("done")
    say([pipe.recv() if pipe.poll(10) else {"error": "it hung"} for _, pipe in children])
    for child, _ in children:
        child.join(10)
        child.kill()


def main() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # The peers print.
    gc.freeze()  # Or a reader's first collection would copy all of torch's pages.
    for line in iter(sys.stdin.readline, ""):
        _run(json.loads(line), lambda what: print(json.dumps(what), file=answers, flush=True))


if __name__ == "__main__":
    main()
