"""A Trainer that takes its batches, and its place in them, from a `Loader`.

Trainer itself resumes by skipping `global_step` batches, and ends at a step that it works out from
the loader's length. Both are wrong once the world size or the batch size has changed.
"""

import json
import warnings
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing, contextmanager
from copy import copy
from math import ceil
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.utils import find_batch_size, recursively_apply
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint

from mdsfs_loader.causal import IGNORED
from mdsfs_loader.hf.attention import CannotCheckError, check_attention
from mdsfs_loader.loader import Loader, UnequalStepsError

_STATE_FILE = "mdsfs_loader.json"
"""It has {"epoch": the run's epochs before this one, "loader": the loader's state}."""

_HOOKS = ("_save_checkpoint", "_get_output_dir", "set_initial_training_values", "get_batch_samples")
"""If Trainer stopped calling one of these, a run would go wrong with no error."""


class _Batches:
    """What Trainer gets in place of a DataLoader. accelerate must not split it among ranks."""

    def __init__(self, loader: Loader) -> None:
        self.loader = loader
        self._length = max(len(loader), loader.steps_left)
        self._stand_ins: list[Any] = []

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        """It reads a copy, so each validation is the same, and counting tokens uses up nothing."""
        return self.read(copy(self.loader))

    def read(self, loader: Loader) -> Generator[Any, None, None]:
        self._stand_ins = []
        with closing(_in_equal_steps(loader)) as batches:
            for inputs in batches:
                if loader.gave_stand_in:
                    self._stand_ins.append(inputs)
                yield inputs

    def is_stand_in(self, inputs: Any) -> bool:
        return any(inputs is stand_in for stand_in in self._stand_ins)


class _Filler(dict[str, Any]):
    """Takes the place of a batch in Trainer's count, and is not trained on."""


class _Run(transformers.TrainerCallback):
    """Takes the loader through the epochs of one call of `train`."""

    def __init__(self, loader: Loader, epoch: int, first_step: int) -> None:
        loader.set_epoch(loader.epoch)  # This sets aside an iterator that was kept from a look.
        if not loader.steps_left:  # Trainer would take an empty epoch for the end of the run.
            loader.set_epoch(loader.epoch + 1)
            epoch += 1
        self.loader = loader
        self.batches = _Batches(loader)
        self.first_step = first_step
        self.epoch = self.last_epoch = epoch
        self.real_batches = 0
        """How many the current optimizer step has."""
        self._offset = loader.epoch - epoch
        self._iterator: Generator[Any, None, None] | None = None
        self._before_step: dict[str, Any] | None = None

    def state(self) -> dict[str, Any]:
        """Returns the place of the last optimizer step. A signal may ask for it during the next."""
        return {"epoch": self.epoch, "loader": self._before_step or self.loader.state_dict()}

    def take(self, count: int) -> list[Any]:
        """The iterator is left open at the epoch's end, so that no look can displace its state."""
        assert self._iterator is not None
        self.real_batches = min(count, self.loader.steps_left)
        if self.real_batches:
            self._before_step = self.loader.state_dict()
        return [next(self._iterator) for _ in range(self.real_batches)]

    def close(self) -> None:
        if self._iterator is not None:
            self._iterator.close()

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.close()
        self.epoch += self._iterator is not None
        self.loader.set_epoch(self.epoch + self._offset)
        self._iterator = self.batches.read(self.loader)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._before_step = None
        given = sum(lanes * count for lanes, count in self.loader.state_dict()["given"])
        is_over = not self.loader.steps_left
        state.epoch = self.epoch + (1 if is_over else given / self.loader.num_samples)
        if is_over and self.epoch == self.last_epoch:
            state.max_steps = state.global_step  # After a skip, the last step comes sooner.


class Trainer(transformers.Trainer):
    """A `transformers.Trainer` whose `train_dataset` and `eval_dataset` may each be a `Loader`.

    The loader's `transform` must give the model's arguments, as `causal_lm` does. The loader also
    sets the batch size and the workers, so the arguments for those have no effect.

    Each checkpoint holds the loader's state. A resumed run trains on each remaining sample once, on
    any world size, and its learning rate schedule ends where the data does. A rank that has run out
    of samples adds nothing to the gradient, or to the evaluation's loss, the mean over all labels.

    Before the first step on packed rows it calls `check_attention`, unless that keyword is false.
    """

    _run: _Run | None = None
    _evaluated: _Batches | None = None
    _is_stand_in = False

    def __init__(self, *args: Any, check_attention: bool = True, **options: Any) -> None:
        for name in _HOOKS:
            if not hasattr(transformers.Trainer, name):
                raise RuntimeError(
                    f"the Trainer of transformers {transformers.__version__} has no {name}, which "
                    "this mdsfs-loader needs. Upgrade it, or install transformers 4.57 to 5.27."
                )
        super().__init__(*args, **options)
        self._checks_attention = check_attention

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **options: Any) -> Any:
        if not isinstance(loader := self.train_dataset, Loader):
            return super().train(resume_from_checkpoint, *args, **options)
        if resume_from_checkpoint is True:  # If there is no checkpoint, Trainer will say so.
            resume_from_checkpoint = get_last_checkpoint(self.args.output_dir) or True
        self._check_parallelism(loader)
        if not len(loader):
            raise ValueError(f"{loader.path} has too few samples for a step")
        epoch = first_step = 0
        if not isinstance(resume_from_checkpoint, bool | None):
            folder = Path(resume_from_checkpoint)
            first_step = json.loads((folder / "trainer_state.json").read_bytes())["global_step"]
            if not self.args.ignore_data_skip:
                epoch = _load_state(loader, folder)
        run = _Run(loader, epoch, first_step)
        self.callback_handler.callbacks.insert(0, run)
        try:
            with closing(run), _set(self, "_run", run), _set(self.args, "ignore_data_skip", True):
                return super().train(resume_from_checkpoint, *args, **options)
        finally:
            self.callback_handler.callbacks.remove(run)

    def get_train_dataloader(self) -> Any:
        if self._run is not None:
            return self._run.batches
        batches = _wrapped(self.train_dataset)
        return super().get_train_dataloader() if batches is None else batches

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: Any) -> Any:
        """Gives the batches of one optimizer step.

        Most releases make that step only after as many batches as they asked for, which a resumed
        epoch may not have at its end. Fillers go first, since gradients are shared after the last.
        """
        if (run := self._run) is None:
            return super().get_batch_samples(epoch_iterator, num_batches, device)
        batches, items = super().get_batch_samples(iter(run.take(num_batches)), num_batches, device)
        if not batches:
            return batches, items
        if self._checks_attention and self.state.global_step == run.first_step:
            self._check_attention(batches[0])
        main_input = getattr(self.model, "main_input_name", "input_ids")
        filler = _Filler({main_input: torch.empty(0, 0, dtype=torch.long)})
        return [filler] * (num_batches - len(batches)) + batches, items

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
            return dataloader.loader.num_samples
        return super().num_examples(dataloader)

    def set_initial_training_values(self, args: Any, *more: Any, **options: Any) -> Any:
        """Makes Trainer's counts of epochs and steps fit what the loader has left."""
        values = list(super().set_initial_training_values(args, *more, **options))
        if (run := self._run) is None:
            return values
        steps_per_epoch, this_epoch = (
            ceil(batches / args.gradient_accumulation_steps)
            for batches in (len(run.loader), run.loader.steps_left)
        )
        if args.max_steps > 0:
            left = args.max_steps - run.first_step
        else:
            left = ceil(this_epoch + (args.num_train_epochs - run.epoch - 1) * steps_per_epoch)
        epochs = 1 + max(ceil((left - this_epoch) / steps_per_epoch), 0) if left > 0 else 0
        run.last_epoch = run.epoch + epochs - 1
        # Trainer begins at the epoch `global_step // values[1]`, which means nothing here.
        values[0] = run.first_step // values[1] + epochs
        values[-1] = run.first_step + max(left, 0)
        return values

    def training_step(self, model: Any, inputs: Any, *args: Any, **options: Any) -> torch.Tensor:
        if (run := self._run) is None:
            return super().training_step(model, inputs, *args, **options)
        if isinstance(inputs, _Filler):
            return torch.zeros((), device=self.args.device)
        self.current_gradient_accumulation_steps = run.real_batches
        with _set(self, "_is_stand_in", run.batches.is_stand_in(inputs)):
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
        self._check_parallelism(dataloader.loader)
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
            (folder / _STATE_FILE).write_text(json.dumps(self._run.state()))
        super()._save_checkpoint(model, trial, *args, **options)

    def _check_attention(self, inputs: Any) -> None:
        """Packed rows are known by their `position_ids`, with no mask to keep documents apart."""
        is_packed = isinstance(inputs, Mapping) and inputs.get("position_ids") is not None
        if not is_packed or inputs.get("attention_mask") is not None:
            return
        try:
            check_attention(self.model_wrapped, flatten="cu_seq_lens_q" in inputs)
        except CannotCheckError as error:
            warnings.warn(str(error), stacklevel=2)
        except RuntimeError as error:
            raise RuntimeError(
                f"{error} To train all the same, give Trainer check_attention=False."
            ) from error

    def _check_parallelism(self, loader: Loader) -> None:
        config = getattr(self.accelerator, "parallelism_config", None)
        context_size = getattr(config, "cp_size", None) or 1
        if (getattr(config, "sp_size", None) or 1) > 1:
            raise ValueError(
                "a Loader does not work with DeepSpeed's sequence parallelism, which would train "
                "on each batch several times"
            )
        if context_size > 1 and self._checks_attention:
            raise ValueError(
                "context parallelism drops the mask that keeps a row's documents apart. If tokens "
                "may see other documents, give Trainer check_attention=False."
            )
        replicas = self.args.world_size // self.get_tp_size() // context_size
        if loader.world_size != replicas:
            raise ValueError(
                f"the run has {replicas} replicas of the model, but the Loader has a world size of "
                f"{loader.world_size}: give it the data-parallel rank and world_size"
            )


def _in_equal_steps(loader: Loader) -> Generator[Any, None, None]:
    """Iterates with stand-ins if there is no other way, since Trainer knows to ignore them."""
    try:
        yield from loader
    except UnequalStepsError:
        with _set(loader, "stand_ins", True):
            yield from loader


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
