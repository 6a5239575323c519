"""Keeps Lightning's count of batches in step with a resumed loader.

Lightning ends an epoch when the batches that it has counted reach `len(loader)`. After a resume on
another world size or batch size, its count is in the old unit: it would stop early and lose
samples, or never see the last batch as the last. It gives a loader no hook, so the loader finds
the fit loop among its callers and adds a callback. Lightning is never imported here.
"""

import inspect
import sys
from collections.abc import Callable
from typing import Any

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")


def follow_fit_loop(loader: object, steps_left: Callable[[], int]) -> None:
    """Does nothing unless Lightning is setting up the training data of a resumed run."""
    if not any(package in sys.modules for package in _PACKAGES):
        return
    frame = inspect.currentframe()
    while frame is not None:
        package, _, module = frame.f_globals.get("__name__", "").partition(".loops.")
        if package in _PACKAGES and (module, frame.f_code.co_name) == ("fit_loop", "setup_data"):
            if (loop := frame.f_locals["self"]).trainer.ckpt_path is not None:
                _add_callback(sys.modules[package], loop, loader, steps_left)
            return
        frame = frame.f_back


def _add_callback(package: Any, loop: Any, loader: Any, steps_left: Callable[[], int]) -> None:
    def on_train_start(trainer: Any, _: Any) -> None:
        trainer.callbacks = [other for other in trainer.callbacks if other is not callback]
        # Lightning's count says nothing about one loader among several.
        if loop._combined_loader.flattened != [loader]:
            return
        # If the model asked for `estimated_stepping_batches`, Lightning set up its data before it
        # read the checkpoint, and has not given the loader its state.
        if states := loop._combined_loader_states_to_load:
            loader.load_state_dict(states.pop())
            iter(loop._data_fetcher)
        counts = loop.epoch_loop.batch_progress.current
        if left := steps_left():
            shift = len(loader) - left - counts.ready
            for name in "ready", "started", "processed", "completed":
                setattr(counts, name, getattr(counts, name) + shift)

    callback = package.callbacks.LambdaCallback(on_train_start=on_train_start)
    loop.trainer.callbacks.append(callback)
