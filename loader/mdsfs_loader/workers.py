"""Makes batches in worker processes.

A worker writes a whole batch into one anonymous file in memory, and passes the descriptor. The loop
maps that file, so it copies nothing, and /dev/shm may be as small as in a container.

    u64 length | the pickled batch, without its tensors' bytes | those bytes, each part aligned

Workers take the steps in turn, and each stays `_AHEAD` batches ahead: the loop sends it a byte for
each batch that it takes.
"""

import ctypes
import fcntl
import io
import multiprocessing
import multiprocessing.util
import os
import pickle
import random
import signal
import socket
import traceback
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import suppress
from multiprocessing.process import BaseProcess
from typing import Any

import numpy as np
import torch

_AHEAD = 2
_ALIGNMENT = 64
_LIBC = ctypes.CDLL(None, use_errno=True)
_MFD_CLOEXEC = 1
_JOB_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)

Produce = Callable[[range], Iterator[Any]]
"""Yields the batches of some steps."""


def in_workers(produce: Produce, steps: range, count: int, seed: str) -> Generator[Any, None, None]:
    """Yields what `produce(steps)` would. The workers end when this generator does."""
    workers: list[tuple[BaseProcess, socket.socket]] = []
    # At exit, this runs before multiprocessing waits for the workers. It does nothing in a fork.
    stop = multiprocessing.util.Finalize(None, _stop, (workers,), exitpriority=0)
    try:
        for number in range(min(count, len(steps))):
            ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            arguments = (produce, steps[number::count], theirs, ours, f"{seed},{number}")
            process = multiprocessing.Process(target=_work, args=arguments, daemon=True)
            with theirs:
                process.start()
            workers.append((process, ours))
        for turn, step in enumerate(steps):
            yield _receive(*workers[turn % count], step)
    finally:
        stop()


def _stop(workers: Sequence[tuple[BaseProcess, socket.socket]]) -> None:
    for process, connection in workers:
        connection.close()
        process.kill()
    for process, _ in workers:
        process.join()


def _receive(process: BaseProcess, connection: socket.socket, step: int) -> Any:
    size, files = b"", list[int]()
    with suppress(ConnectionResetError):
        size, files, _, _ = socket.recv_fds(connection, 8, 1)
    if not size:
        process.join(5)
        raise RuntimeError(
            f"the loader's worker {process.pid} ended with the status {process.exitcode} before "
            f"it made batch {step}; -9 often means that memory ran out"
        )
    if not files:
        raise OSError(f"cannot receive batch {step}, since this process has too many open files")
    with suppress(BrokenPipeError):
        connection.send(b".", socket.MSG_NOSIGNAL)
    try:
        # Unlike Python's mmap, this keeps no descriptor open for as long as the batch lives.
        path, length = f"/proc/self/fd/{files[0]}", int.from_bytes(size, "little")
        content = torch.from_file(path, shared=True, size=length, dtype=torch.uint8)
    finally:
        os.close(files[0])
    batch, failure = _Unpickler(content).load()
    if failure:
        raise batch from RuntimeError(f"in the loader's worker, making batch {step}:\n{failure}")
    return batch


def _work(
    produce: Produce, steps: range, connection: socket.socket, other_end: socket.socket, seed: str
) -> None:
    other_end.close()
    _die_with_parent()
    # A scheduler signals the whole job, and the loop may want more batches before it checkpoints.
    for number in _JOB_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    torch.set_num_threads(1)
    random.seed(seed)
    np.random.seed(random.getrandbits(32))
    torch.default_generator.manual_seed(random.getrandbits(63))
    with suppress(BrokenPipeError, ConnectionResetError):  # The loop has gone.
        for sent, (file, size) in enumerate(_files(produce, steps), 1):
            socket.send_fds(connection, [size.to_bytes(8, "little")], [file], socket.MSG_NOSIGNAL)
            os.close(file)
            if sent >= _AHEAD and not connection.recv(1):
                return
        # Closing a socket that has unread bytes would reset it, before the loop has every batch.
        while connection.recv(1):
            pass


def _die_with_parent() -> None:
    """Has the kernel kill this process when the pipe that multiprocessing's parent holds closes.

    That works whatever `transform` is stuck in. PR_SET_PDEATHSIG would too, but it follows the
    thread that started the worker, which may end long before the loop does.
    """
    parent = multiprocessing.parent_process()
    assert parent is not None
    fcntl.fcntl(parent.sentinel, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(parent.sentinel, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(parent.sentinel, fcntl.F_SETFL, os.O_ASYNC)
    if not parent.is_alive():
        os._exit(0)


def _files(produce: Produce, steps: range) -> Iterator[tuple[int, int]]:
    """Yields a descriptor and a size for each batch, or in the end for an error."""
    try:
        for batch in produce(steps):
            yield _write((batch, None))
    except Exception as error:
        try:
            portable = pickle.loads(pickle.dumps(error))
        except Exception:
            portable = RuntimeError(repr(error))
        yield _write((portable, traceback.format_exc()))


def _write(message: object) -> tuple[int, int]:
    pickled = io.BytesIO()
    pickler = _Pickler(pickled)
    pickler.dump(message)
    start = _aligned(8 + pickled.tell())
    with open(_memory_file(), "wb", closefd=False) as file:
        file.write(pickled.tell().to_bytes(8, "little") + pickled.getvalue().ljust(start - 8))
        for _, content in pickler.storages.values():
            file.write(content.numpy().data)
            file.write(bytes(-len(content) % _ALIGNMENT))
        return file.fileno(), start + pickler.size


def _memory_file() -> int:
    """It calls libc, since conda's Pythons have no `os.memfd_create`."""
    if (file := int(_LIBC.memfd_create(b"mdsfs-loader", _MFD_CLOEXEC))) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return file


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


class _Pickler(pickle.Pickler):
    """Sets aside the memory of plain tensors. The tensors of a split column share theirs."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.storages: dict[tuple[int, int], tuple[int, torch.Tensor]] = {}
        self.size = 0

    def persistent_id(self, value: Any) -> object:
        if type(value) is not torch.Tensor or not _is_plain(value):
            return None
        storage = value.untyped_storage()
        key = storage.data_ptr(), storage.nbytes()
        if key not in self.storages and key[1] > max(64 * value.nbytes, 64 << 20):
            value = value.clone()  # It is a small view of something large, such as a table.
            storage = value.untyped_storage()
            key = storage.data_ptr(), storage.nbytes()
        if key not in self.storages:
            self.storages[key] = self.size, torch.empty(0, dtype=torch.uint8).set_(storage)
            self.size += _aligned(key[1])
        offset = self.storages[key][0] // value.itemsize + value.storage_offset()
        return value.dtype, tuple(value.shape), value.stride(), offset


def _is_plain(tensor: torch.Tensor) -> bool:
    is_special = tensor.requires_grad or tensor.is_quantized or tensor.is_nested
    is_lazy = tensor.is_conj() or tensor.is_neg()
    return tensor.is_cpu and tensor.layout == torch.strided and not is_special and not is_lazy


class _Unpickler(pickle.Unpickler):
    def __init__(self, content: torch.Tensor) -> None:
        view = content.numpy().data
        length = int.from_bytes(view[:8], "little")
        super().__init__(io.BytesIO(view[8 : 8 + length]))
        self._bytes = view[_aligned(8 + length) :]
        self._typed: dict[torch.dtype, torch.Tensor] = {}

    def persistent_load(self, described: Any) -> torch.Tensor:
        dtype, shape, stride, offset = described
        if not self._bytes:
            return torch.empty(shape, dtype=dtype)
        if dtype not in self._typed:
            self._typed[dtype] = torch.frombuffer(self._bytes, dtype=dtype)
        return self._typed[dtype].as_strided(shape, stride, offset)
