"""The readers, each a process that checks every byte that it gets."""

import errno
import io
import multiprocessing
import os
import pickle
import random
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import safetensors.numpy

from tests.rig.corpus import Corpus
from tests.rig.peers import PEERS_PYTHON, peers_environment

BATCH = 80
QUICK_RUN = 400
FORK = multiprocessing.get_context("fork")


class Board:
    """What the readers and the parent tell one another."""

    def __init__(self, readers: int):
        self.reads = FORK.RawArray("q", readers)
        self.direct = FORK.RawArray("q", readers)
        self.refused = FORK.RawArray("q", readers)
        self.slowest = FORK.RawArray("d", readers)
        self.last_done = FORK.RawArray("d", readers)
        self.errors_allowed_until = FORK.RawValue("d", 0)
        self.start = FORK.Event()
        self.stop = FORK.RawValue("b", False)


def check_sample(mount: Path, corpus: Corpus, index: int, view: int) -> None:
    name, tokens = f"{index // 10_000:06d}/{index:010d}", corpus.tokens(index)
    path = [
        f"samples/input_ids/{name}.npy",
        f"values/input_ids/{name}.bin",
        f"samples/id/{name}.txt",
    ]
    with open(mount / path[view], "rb", buffering=0) as file:
        data = file.read()
        # Otherwise the kernel, not the daemon, would answer the next reader.
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if view == 0:
        right = len(data) == 128 + tokens.nbytes and np.array_equal(
            np.load(io.BytesIO(data)), tokens
        )
    else:
        right = data == (tokens.tobytes() if view == 1 else corpus.name(index).encode())
    if not right:
        sys.exit(f"WRONG BYTES in {mount / path[view]}")


def check_batch(mount: Path, corpus: Corpus, number: int) -> None:
    path = mount / f"batches/{BATCH}/000000/{number:010d}.safetensors"
    tokens = np.concatenate([corpus.tokens(number * BATCH + row) for row in range(BATCH)])
    if not np.array_equal(safetensors.numpy.load(path.read_bytes())["input_ids"], tokens):
        sys.exit(f"WRONG BYTES in {path}")


def file_reader(mount: Path, corpus: Corpus, dice: random.Random, *, in_order: bool):
    """Reads runs of samples: in order, which prefetches, or at random within a shard."""
    index = dice.randrange(len(corpus))

    def read_next() -> None:
        nonlocal index
        if dice.random() < 0.01:
            index = dice.randrange(len(corpus))
        elif in_order:
            index = (index + 1) % len(corpus)
        else:
            index += dice.randrange(corpus.per_shard) - index % corpus.per_shard
        check_sample(mount, corpus, index, dice.randrange(3))
        if in_order and dice.random() < 0.02:  # A quick run has its files filled ahead.
            view = dice.randrange(3)
            for later in range(index, min(index + QUICK_RUN, len(corpus))):
                check_sample(mount, corpus, later, view)
        if dice.random() < 0.02:
            for batch in range(max(0, index // BATCH - 3), index // BATCH + 1):
                check_batch(mount, corpus, batch)

    return read_next


def direct_reader(mount: Path, corpus: Corpus, board: Board, number: int):
    """Reads shuffled epochs with the loader, in a process that ends when this one does."""
    command = [PEERS_PYTHON, Path(__file__).with_name("loader.py"), mount]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    loader, seen = subprocess.Popen(command, env=peers_environment({}), **pipes), set()

    def read_next() -> None:
        os.write(loader.stdin.fileno(), b"\n")
        if isinstance(answer := pickle.load(loader.stdout), OSError):
            raise answer
        for index, *values in answer[0]:
            if index in seen or values != [corpus.name(index), corpus.tokens(index).tobytes()]:
                sys.exit(f"WRONG OR REPEATED SAMPLE {index} from the loader on {mount}")
            seen.add(index)
        if len(seen) == len(corpus):
            seen.clear()
        board.direct[number] += answer[1]

    return read_next


def read(number: int, mount: Path, corpus: Corpus, board: Board, settings) -> None:
    dice, parent = random.Random(f"{settings.seed}/{number}"), os.getppid()
    board.start.wait(120)
    if number < settings.readers:
        read_next = file_reader(mount, corpus, dice, in_order=number % 4 < 2)
    else:
        read_next = direct_reader(mount, corpus, board, number)
    while not board.stop.value and os.getppid() == parent:
        began = time.monotonic()
        try:
            read_next()
            board.reads[number] += 1
        except OSError as error:
            if error.errno != errno.EIO or began > board.errors_allowed_until.value:
                sys.exit(f"UNEXPLAINED ERROR: {error}")
            board.refused[number] += 1
        board.last_done[number] = time.monotonic()
        board.slowest[number] = max(board.slowest[number], time.monotonic() - began)
        time.sleep(dice.expovariate(settings.pace))
