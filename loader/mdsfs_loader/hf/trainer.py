"""A Trainer that takes its batches, and its place in them, from a `Loader`.

Trainer itself resumes by skipping `global_step` batches, and ends at a step that it works out from
the loader's length. Both are wrong once the world size or the batch size has changed.
"""

import json
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from math import ceil
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.utils import find_batch_size, recursively_apply
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint

from mdsfs_loader.causal import IGNORED
from mdsfs_loader.loader import Loader

_STATE_FILE = "mdsfs_loader.json"
"""It has {"epoch": the iterations before this one, "loader": the loader's state}."""


class _Batches:
    """What Trainer gets in place of a DataLoader. accelerate must not split it among ranks."""

    def __init__(self, loader: Loader) -> None:
        self.loader = loader
        self.length = len(loader)
        self._stand_ins: list[Any] = []

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Any]:
        self.length, self._stand_ins = len(self.loader), []
        real_steps = self.loader._real_steps_left()
        for step, inputs in enumerate(self.loader):
            if step >= real_steps:
                self._stand_ins.append(inputs)
            yield inputs

    def is_stand_in(self, inputs: Any) -> bool:
        return any(inputs is stand_in for stand_in in self._stand_ins)


class _Run(transformers.TrainerCallback):
    """Keeps the loader's place as of the last optimizer step, since Trainer fetches ahead."""

    def __init__(self, loader: Loader, epoch: int, first_step: int) -> None:
        self.batches = _Batches(loader)
        self.first_step = first_step
        self.saved = {"epoch": epoch, "loader": loader.state_dict()}
        self.epoch = epoch

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        loader = self.batches.loader
        place = loader.state_dict()
        self.saved = {"epoch": self.epoch, "loader": place}
        given = sum(lanes * count for lanes, count in place["given"])
        state.epoch = self.epoch + given / loader._folder.samples

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.epoch += 1


class Trainer(transformers.Trainer):
    """A `transformers.Trainer` whose `train_dataset` and `eval_dataset` may each be a `Loader`.

    The loader's `transform` must give the model's arguments, as `causal_lm` does. The loader also
    sets the batch size and the workers, so the arguments for those have no effect.

    Each checkpoint holds the loader's state. A resumed run trains on each remaining sample once, on
    any world size, and its learning rate schedule ends where the data does. Stand-in batches count
    neither in training nor in evaluation, where the loss is the mean over all labels.
    """

    _run: _Run | None = None
    _evaluated: _Batches | None = None
    _is_stand_in = False

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **options: Any) -> Any:
        if not isinstance(loader := self.train_dataset, Loader):
            return super().train(resume_from_checkpoint, *args, **options)
        if resume_from_checkpoint is True:  # If there is no checkpoint, Trainer will say so.
            resume_from_checkpoint = get_last_checkpoint(self.args.output_dir) or True
        epoch = first_step = 0
        if not isinstance(resume_from_checkpoint, bool | None):
            folder = Path(resume_from_checkpoint)
            first_step = json.loads((folder / "trainer_state.json").read_bytes())["global_step"]
            if not self.args.ignore_data_skip:
                epoch = _load_state(loader, folder)
        self._check_world_size(loader)
        self._run = run = _Run(loader, epoch, first_step)
        self.callback_handler.callbacks.insert(0, run)
        try:
            with _set(self.args, "ignore_data_skip", True):
                return super().train(resume_from_checkpoint, *args, **options)
        finally:
            self.callback_handler.callbacks.remove(run)
            self._run = None

    def get_train_dataloader(self) -> Any:
        if self._run is not None:
            return self._run.batches
        batches = _wrapped(self.train_dataset)
        return super().get_train_dataloader() if batches is None else batches

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        chosen: Any = self.eval_dataset
        if eval_dataset is not None:
            chosen = chosen[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        batches = _wrapped(chosen)
        return super().get_eval_dataloader(eval_dataset) if batches is None else batches

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        batches = _wrapped(test_dataset)
        return super().get_test_dataloader(test_dataset) if batches is None else batches

    def num_examples(self, dataloader: Any) -> int:
        if isinstance(dataloader, _Batches):
            return dataloader.loader._folder.samples
        return super().num_examples(dataloader)

    def set_initial_training_values(self, args: Any, *more: Any, **options: Any) -> Any:
        """Makes Trainer's counts of epochs and steps fit what the loader has left."""
        values = list(super().set_initial_training_values(args, *more, **options))
        if (run := self._run) is None:
            return values
        loader, steps_per_epoch = run.batches.loader, values[1]
        if not loader._steps_left():  # Trainer would take an empty epoch for the end of the run.
            loader._loaded = None
            run.epoch += 1
        run.batches.length = loader._steps_left()
        this_epoch = ceil(run.batches.length / args.gradient_accumulation_steps)
        if args.max_steps > 0:
            left = args.max_steps - run.first_step
        else:
            left = ceil(this_epoch + (args.num_train_epochs - run.epoch - 1) * steps_per_epoch)
        epochs = 1 + max(ceil((left - this_epoch) / steps_per_epoch), 0) if left > 0 else 0
        if epochs > 1 or (epochs and run.epoch):
            warnings.warn(
                f"this run reads {loader._folder.path} more than once, in the same order. Set "
                "num_train_epochs=1, and make the plan longer with until, size or repeat.",
                stacklevel=2,
            )
        # Trainer begins at the epoch `global_step // steps_per_epoch`.
        values[0] = run.first_step // steps_per_epoch + epochs
        values[-1] = run.first_step + max(left, 0)
        return values

    def training_step(self, model: Any, inputs: Any, *args: Any, **options: Any) -> torch.Tensor:
        is_stand_in = self._run is not None and self._run.batches.is_stand_in(inputs)
        with _set(self, "_is_stand_in", is_stand_in):
            return super().training_step(model, inputs, *args, **options)

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        if isinstance(num_items_in_batch, torch.Tensor):  # A step with no label would give NaN.
            num_items_in_batch = num_items_in_batch.masked_fill(num_items_in_batch == 0, 1)
        result: Any = super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        # A transform other than `causal_lm` may have left a stand-in's labels in place.
        return result * 0 if self._is_stand_in and not return_outputs else result

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        arguments = dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
        if not isinstance(dataloader, _Batches):
            return super().evaluation_loop(*arguments)
        if self.args.batch_eval_metrics:
            raise ValueError("batch_eval_metrics does not work with a Loader")
        self._check_world_size(dataloader.loader)
        self._loss_and_weight = torch.zeros(2, dtype=torch.float64, device=self.args.device)
        with (
            _set(self, "_evaluated", dataloader),
            _set(self, "_is_stand_in", False),
            _set(self, "gather_function", self._gather_real_rows),
            _set(self.args, "average_tokens_across_devices", False),
        ):
            output = super().evaluation_loop(*arguments)
        loss, weight = self.accelerator.reduce(self._loss_and_weight, "sum").tolist()
        if weight and output.metrics is not None:
            output.metrics[f"{metric_key_prefix}_loss"] = loss / weight
        return output

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **options: Any) -> Any:
        if self._evaluated is None:
            return super().prediction_step(model, inputs, *args, **options)
        self._is_stand_in = self._evaluated.is_stand_in(inputs)
        labels = inputs.get("labels")
        if isinstance(labels, torch.Tensor) and not labels.is_floating_point():
            weight = int((labels != IGNORED).sum())
        else:
            weight = find_batch_size(inputs)
        loss, *rest = super().prediction_step(model, inputs, *args, **options)
        if loss is not None and weight and not self._is_stand_in:
            self._loss_and_weight[0] += loss.double() * weight
            self._loss_and_weight[1] += weight
        return loss, *rest

    def _gather_real_rows(self, data: Any) -> Any:
        """Ranks may have batches of different sizes, which Trainer's own gathering forbids."""

        def gather(tensor: torch.Tensor) -> torch.Tensor:
            tensor, accelerator = torch.atleast_1d(tensor), self.accelerator
            count = torch.tensor([0 if self._is_stand_in else len(tensor)], device=tensor.device)
            counts = accelerator.gather(count).tolist()
            parts = accelerator.gather(accelerator.pad_across_processes(tensor)).chunk(len(counts))
            return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])

        return recursively_apply(gather, data)

    def _save_checkpoint(self, model: Any, trial: Any, *args: Any, **options: Any) -> None:
        # This file comes first, so that any checkpoint from which Trainer can resume has it.
        if self._run is not None and self.args.should_save:
            name = f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}"
            folder = Path(self._get_output_dir(trial), name)
            folder.mkdir(parents=True, exist_ok=True)
            (folder / _STATE_FILE).write_text(json.dumps(self._run.saved))
        super()._save_checkpoint(model, trial, *args, **options)

    def _check_world_size(self, loader: Loader) -> None:
        per_replica = self._train_batch_size * self.args.gradient_accumulation_steps
        replicas = self.get_total_train_batch_size(self.args) // per_replica
        if (world_size := loader._place()[1]) != replicas:
            raise ValueError(
                f"the run has {replicas} replicas of the model, but the Loader has a world size of "
                f"{world_size}: give it the data-parallel rank and world_size"
            )


def _wrapped(dataset: object) -> _Batches | None:
    return _Batches(dataset) if isinstance(dataset, Loader) else None


def _load_state(loader: Loader, checkpoint: Path) -> int:
    """Returns the epoch that the checkpoint is in."""
    try:
        saved = json.loads((checkpoint / _STATE_FILE).read_bytes())
    except FileNotFoundError:
        raise ValueError(
            f"{checkpoint} has no {_STATE_FILE}, so nothing tells which samples it has trained on. "
            "To read the data from its beginning, set ignore_data_skip=True."
        ) from None
    loader.load_state_dict(saved["loader"])
    return int(saved["epoch"])


@contextmanager
def _set(owner: object, name: str, value: object) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)
