"""Keeps Lightning's counts of epochs and batches in step with a loader.

Lightning ends an epoch when the batches that it has counted reach `len(loader)`. After a resume on
another world size or batch size, that count is in the old unit. Lightning also takes an epoch that
was stopped for a finished one, and after some resumes a finished one for the next.

It has no hook that tells a loader of its Trainer. So a loader that Lightning iterates looks for the
Trainer among its callers, and gives it a callback. Lightning is never imported here.
"""

import sys
from collections.abc import Iterator
from copy import copy
from dataclasses import fields
from operator import attrgetter
from types import FrameType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mdsfs_loader.loader import Loader

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_NEEDED = (
    "_combined_loader_states_to_load",
    "epoch_progress.current.started",
    "epoch_loop.batch_progress.current.ready",
    "epoch_loop.restarted_on_train_batch_end",
    "reset_restart_stage",
    "update_restart_stage",
)
"""What this uses of `trainer.fit_loop`."""
_STEP_SIZE = "samples_per_step"
"""A key that is added to the loader's state in a checkpoint."""


def for_lightning(loader: "Loader") -> Iterator[Any] | None:
    """Returns an iterator for Lightning, or None if the caller of `Loader.__iter__` is not that."""
    frame: FrameType | None = sys._getframe(1).f_back
    module = frame.f_globals.get("__name__", "") if frame else ""
    name = next((name for name in _PACKAGES if module.startswith(f"{name}.")), None)
    is_for_estimate = False
    while name and frame:
        is_for_estimate = frame.f_code.co_name == "estimated_stepping_batches"
        if isinstance(trainer := frame.f_locals.get("self"), sys.modules[name].Trainer):
            if not (trainer.training or is_for_estimate):
                return iter(copy(loader))  # The loader stays put, so each validation is the same.
            fit = _fit_of(trainer, sys.modules[name])
            fit.is_estimated |= is_for_estimate
            return fit.batches(loader)
        frame = frame.f_back
    return None


def _fit_of(trainer: Any, package: Any) -> "_Fit":
    for callback in trainer.callbacks:
        if isinstance(fit := getattr(callback.teardown, "__self__", None), _Fit):
            return fit
    return _Fit(trainer, package)


class _Fit:
    """Follows one call of `Trainer.fit`."""

    def __init__(self, trainer: Any, package: Any) -> None:
        try:
            attrgetter(*_NEEDED)(trainer.fit_loop)
        except AttributeError as error:
            raise RuntimeError(
                f"this mdsfs-loader does not work with Lightning {package.__version__}, where "
                f"{error}. Upgrade both, or install Lightning 2.6."
            ) from None
        self.is_estimated = False
        """Whether the model has asked for `estimated_stepping_batches`."""
        self._trainer = trainer
        self._loader: Loader | None = None
        self._resumed_epoch: int | None = None
        """The loader's epoch for the first iteration after a resume."""
        self._before_step: tuple[int, dict[str, Any]] | None = None
        """A `global_step`, and the state before the first batch that came after that step."""
        self._callback = package.callbacks.LambdaCallback(
            on_train_start=self._resume, on_save_checkpoint=self._save, teardown=self._end
        )
        trainer.callbacks = [self._callback, *trainer.callbacks]

    def batches(self, loader: "Loader") -> Iterator[Any]:
        self._loader = loader
        return self._batches(loader)

    def _batches(self, loader: "Loader") -> Iterator[Any]:
        trainer = self._trainer
        epoch, self._resumed_epoch = self._resumed_epoch, None
        loader.set_epoch(max(loader.epoch, trainer.current_epoch) if epoch is None else epoch)
        batches, left = iter(loader), loader.steps_left
        while True:
            if self._only_loader():
                if not self._before_step or self._before_step[0] != trainer.global_step:
                    self._before_step = trainer.global_step, loader.state_dict()
                if left != loader.steps_left:  # Steps were skipped.
                    self._set_batch_count(len(loader) - loader.steps_left)
            try:
                batch = next(batches)
            except StopIteration:
                return
            left = loader.steps_left
            yield batch

    def _only_loader(self) -> bool:
        """Lightning's count of batches says nothing about one loader among several."""
        given = self._trainer.train_dataloader
        given = tuple(given.values()) if isinstance(given, dict) else given
        return given in (self._loader, [self._loader], (self._loader,))

    def _resume(self, trainer: Any, *_: Any) -> None:
        loop, loader = trainer.fit_loop, self._loader
        if loader is None or trainer.ckpt_path is None or not self._only_loader():
            return
        # Lightning has not loaded the state if it set up its data before it read the checkpoint.
        if states := loop._combined_loader_states_to_load:
            self._check_schedule(loader, states[0])
            loader.load_state_dict(states.pop())
        self._before_step = None
        if not loop.epoch_progress.current.started:
            return
        done = len(loader) - loader.steps_left
        is_in_mid_epoch = done < trainer.num_training_batches
        self._resumed_epoch = loader.epoch + (not is_in_mid_epoch)
        for counts in loop.epoch_progress.current, loop.epoch_progress.total:
            _set_all(counts, counts.started)
            counts.processed = counts.completed = counts.started - is_in_mid_epoch
        if is_in_mid_epoch:
            loop.restarting = True
            loop.update_restart_stage()
            self._set_batch_count(max(done, 0))
            batches = loop.epoch_loop.batch_progress
            batches.is_last_batch = False
            # Lightning is about to count the batch at whose end the checkpoint was saved.
            batches.current.completed -= loop.epoch_loop.restarted_on_train_batch_end
        else:
            loop.epoch_loop.reset()
            loop.epoch_loop.restarting = False
            loop.epoch_loop.reset_restart_stage()
            loop.reset_restart_stage()

    def _set_batch_count(self, count: int) -> None:
        _set_all(self._trainer.fit_loop.epoch_loop.batch_progress.current, count)

    def _step_size(self, loader: "Loader") -> int:
        return int(loader.batch_size * loader.world_size * self._trainer.accumulate_grad_batches)

    def _check_schedule(self, loader: "Loader", state: dict[str, Any]) -> None:
        trainer, now = self._trainer, self._step_size(loader)
        is_by_step = any(each.interval == "step" for each in trainer.lr_scheduler_configs)
        if not (self.is_estimated and is_by_step) or state.get(_STEP_SIZE, now) == now:
            return
        if trainer.estimated_stepping_batches != trainer.max_steps:
            raise ValueError(
                f"the checkpoint has {state[_STEP_SIZE]} samples in an optimizer step, and this "
                f"run has {now}, so a learning rate schedule from estimated_stepping_batches would "
                "not end with the data. Keep batch size * world size * accumulate_grad_batches as "
                "it was, or set max_steps."
            )

    def _save(self, trainer: Any, _: Any, checkpoint: dict[str, Any]) -> None:
        saved = checkpoint.get("loops", {}).get("fit_loop")
        if (loader := self._loader) is None or not saved or not self._only_loader():
            return
        # A checkpoint has no gradients, so the batches since the last step must come again.
        step, state = self._before_step or (None, {})
        state = state if step == trainer.global_step else loader.state_dict()
        saved["state_dict"]["combined_loader"] = [state | {_STEP_SIZE: self._step_size(loader)}]
        # Lightning calls no hook if it finds its last epoch finished, though the run was stopped
        # early or its plan is longer now.
        if saved["epoch_progress"]["current"]["processed"] == trainer.max_epochs:
            for counts in saved["epoch_progress"].values():
                counts["processed"] = counts["completed"] = counts["started"] - 1

    def _end(self, trainer: Any, *_: Any, **__: Any) -> None:
        trainer.callbacks = [each for each in trainer.callbacks if each is not self._callback]


def _set_all(counts: Any, count: int) -> None:
    for field in fields(counts):
        setattr(counts, field.name, count)
