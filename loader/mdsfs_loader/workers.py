"""Makes batches in worker processes.

A worker pickles a whole batch into one anonymous file in memory, and passes the descriptor, so
/dev/shm may be as small as in a container. The loop reads each tensor's memory out of that file. A
mapping would save the copy, but one kept label would then keep its whole batch, and that mapping.

Workers take the steps in turn, and each stays `_AHEAD` batches ahead: the loop sends it a byte for
each batch that it has read. That file is then written again, which is much quicker than a new one.
"""

import ctypes
import fcntl
import multiprocessing
import multiprocessing.util
import os
import pickle
import random
import signal
import socket
import sys
import traceback
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import suppress
from multiprocessing.process import BaseProcess
from typing import Any, BinaryIO

import numpy as np

_AHEAD = 2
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
    message, files = b"", list[int]()
    with suppress(ConnectionResetError):
        message, files, _, _ = socket.recv_fds(connection, 1, 1)
    if not message:
        process.join(5)
        raise RuntimeError(
            f"the loader's worker {process.pid} ended with the status {process.exitcode} before "
            f"it made batch {step}; -9 often means that memory ran out"
        )
    if not files:
        raise OSError(f"cannot receive batch {step}, since this process has too many open files")
    with open(files[0], "rb") as file:
        batch, failure = pickle.load(file)
    with suppress(BrokenPipeError):
        connection.send(b".", socket.MSG_NOSIGNAL)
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
    random.seed(seed)
    np.random.seed(random.getrandbits(32))
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
        torch.default_generator.manual_seed(random.getrandbits(63))
    with suppress(BrokenPipeError, ConnectionResetError):  # The loop has gone.
        for sent, file in enumerate(_files(produce, steps), 1):
            socket.send_fds(connection, [b"."], [file], socket.MSG_NOSIGNAL)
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


def _files(produce: Produce, steps: range) -> Iterator[int]:
    """Yields a descriptor for each batch, or in the end for an error."""
    files, written = [_memory_file() for _ in range(_AHEAD)], 0
    try:
        for batch in produce(steps):
            yield _write(files[written % _AHEAD], (batch, None))
            written += 1
    except Exception as error:
        try:
            portable = pickle.loads(pickle.dumps(error))
        except Exception:
            portable = RuntimeError(repr(error))
        yield _write(files[written % _AHEAD], (portable, traceback.format_exc()))


def _write(fd: int, message: object) -> int:
    with open(fd, "wb", closefd=False) as file:
        file.seek(0)
        _Pickler(file).dump(message)
        file.seek(0)
    return fd


def _memory_file() -> int:
    """It calls libc, since conda's Pythons have no `os.memfd_create`."""
    if (file := int(_LIBC.memfd_create(b"mdsfs-loader", _MFD_CLOEXEC))) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return file


class _Pickler(pickle.Pickler):
    """Writes the memory of plain tensors as it is. The tensors of a split column share theirs."""

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._torch: Any = sys.modules.get("torch")
        self._storages: dict[tuple[int, int, Any], _Storage] = {}

    def reducer_override(self, value: Any) -> Any:
        if not self._torch or type(value) is not self._torch.Tensor or not _is_plain(value):
            return NotImplemented
        if (size := value.untyped_storage().nbytes()) > max(64 * value.nbytes, 64 << 20):
            value = value.clone()  # It is a small view of something large, such as a table.
            size = value.untyped_storage().nbytes()
        key = value.untyped_storage().data_ptr(), size, value.dtype
        if key not in self._storages:
            self._storages[key] = _Storage(value)
        return _view, (
            self._storages[key],
            tuple(value.shape),
            value.stride(),
            value.storage_offset(),
        )


class _Storage:
    """It is unpickled as a flat tensor over all the memory that a tensor has."""

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor

    def __reduce__(self) -> tuple[Any, ...]:
        torch, tensor = sys.modules["torch"], self._tensor
        content = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).numpy()
        return _flat, (pickle.PickleBuffer(content), tensor.dtype)


def _flat(content: bytearray, dtype: Any) -> Any:
    import torch

    if count := len(content) // dtype.itemsize:
        return torch.frombuffer(content, dtype=dtype, count=count)
    return torch.empty(0, dtype=dtype)


def _view(flat: Any, shape: tuple[int, ...], stride: tuple[int, ...], offset: int) -> Any:
    return flat.as_strided(shape, stride, offset)


def _is_plain(tensor: Any) -> bool:
    is_special = tensor.requires_grad or tensor.is_quantized or tensor.is_nested
    is_lazy = tensor.is_conj() or tensor.is_neg()
    is_strided = tensor.layout == sys.modules["torch"].strided
    return tensor.is_cpu and is_strided and not is_special and not is_lazy
