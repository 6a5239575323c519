"""One rank of a run under Trainer or Lightning, whose model has one weight. It runs in a fork."""


def toy_run(
    framework,
    path,
    folder,
    turn,
    rank,
    world,
    keys="",
    size=4,
    accumulate=1,
    epochs=3,
    saves_every=1,
    crash_at=None,
    stop_at=None,
    skip_at=None,
    is_new=False,
    estimates=True,
    counts_tokens=False,
    **settings,
):
    """The learning rate falls from 1 to 0, and every batch has the gradient 1.

    It crashes once it has made `crash_at` optimizer steps, and skips four batches after `skip_at`.
    Lightning is told to stop after `stop_at` batches. Rank 0 takes a look after every step.
    """
    import json
    import os
    from contextlib import suppress
    from pathlib import Path

    import torch
    from mdsfs_loader import Loader

    os.environ |= dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank))
    os.environ |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(world))
    # The process group is made through a file, so nothing uses this address.
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
    torch.distributed.init_process_group(
        "gloo", f"file://{folder}/{turn}.group", rank=rank, world_size=world
    )
    output = Path(folder, "new" if is_new else "run")
    output.mkdir(exist_ok=True)
    report = {"world": world, "batches": [], "rates": [], "validations": []}
    loader, validation = (
        Loader(each, size, transform=lambda batch: {"input_ids": batch["__index__"]})
        for each in (path + keys, f"{path},range=:16")
    )

    class Crash(Exception):
        pass

    class Model(torch.nn.Linear):
        def forward(self, input_ids):
            if self.training:
                if trainer_step() == crash_at:
                    torch.distributed.barrier()  # Rank 0 has saved by now.
                    raise Crash
                report["batches"].append(input_ids.tolist())
            else:
                report["validations"][-1] += input_ids.tolist()
            return {"loss": self.weight.sum()}

    def after_step(step):
        if rank == 0:
            next(iter(loader))
        if step == skip_at:
            loader.skip(4)

    model = Model(1, 1, bias=False)
    model.weight.data.zero_()
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    optimizer.register_step_pre_hook(
        lambda *_: report["rates"].append(optimizer.param_groups[0]["lr"])
    )

    if framework == "trainer":
        import transformers
        from mdsfs_loader.hf import Trainer

        class Callback(transformers.TrainerCallback):
            def on_step_end(self, args, state, control, **_):
                after_step(state.global_step)

            def on_epoch_end(self, args, state, control, **_):
                report["validations"].append([])

        def trainer_step():
            return trainer.state.global_step

        settings |= {"num_train_epochs": epochs, "gradient_accumulation_steps": accumulate}
        settings |= {"save_steps": saves_every, "eval_strategy": "epoch", "max_grad_norm": 0}
        settings |= {"include_tokens_per_second": True} if counts_tokens else {}
        trainer = Trainer(
            model,
            transformers.TrainingArguments(output, report_to=[], disable_tqdm=True, **settings),
            train_dataset=loader,
            eval_dataset=validation,
            optimizers=(optimizer, None),
            callbacks=[Callback()],
        )
        last = transformers.trainer_utils.get_last_checkpoint
        with suppress(Crash):
            trainer.train(last(output))
        torch.distributed.barrier()
        state = json.loads(Path(last(output), "trainer_state.json").read_text())
    else:
        import lightning

        class Module(lightning.LightningModule):
            def training_step(self, inputs):
                return self.model(**inputs)["loss"]

            def on_train_batch_end(self, outputs, batch, number):
                if (number + 1) % accumulate == 0:
                    after_step(trainer.global_step)
                trainer.should_stop = len(report["batches"]) == stop_at

            def on_validation_start(self):
                report["validations"].append([])

            def validation_step(self, inputs):
                self.model(**inputs)

            def configure_optimizers(self):
                steps = trainer.estimated_stepping_batches if estimates else 1000
                schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: 1 - n / steps)
                return [optimizer], [{"scheduler": schedule, "interval": "step"}]

        def trainer_step():
            return trainer.global_step

        saving = lightning.pytorch.callbacks.ModelCheckpoint(
            output, every_n_train_steps=saves_every, save_last=True, enable_version_counter=False
        )
        settings |= {"max_epochs": epochs, "accumulate_grad_batches": accumulate, "logger": False}
        settings |= {"enable_progress_bar": False, "num_sanity_val_steps": 0}
        trainer = lightning.Trainer(devices=world, strategy="ddp", callbacks=[saving], **settings)
        (module := Module()).model = model
        with suppress(Crash):
            trainer.fit(module, loader, validation, ckpt_path="last")
        torch.distributed.barrier()
        state = torch.load(output / "last.ckpt", weights_only=True)
    return report | {"last_checkpoint": state["global_step"], "weight": model.weight.item()}
