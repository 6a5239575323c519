"""The training guide's own code, on two ranks with a mount each. Runs are killed and resumed."""

import json
import math
import shutil
import subprocess
from contextlib import ExitStack, suppress
from functools import partial
from itertools import count, product
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from tests.loader.numbered import SAMPLES, numbered
from tests.recipes.toy_run import toy_run
from tests.rig.docs import code_blocks
from tests.rig.environment import TOOLS
from tests.rig.faulty import FaultyStore
from tests.rig.forks import Forks
from tests.rig.mds import write_mds
from tests.rig.needs import need
from tests.rig.peers import peers_environment

pytestmark = pytest.mark.timeout(700)

PAGE = "docs/loader.md"
HEADINGS = {
    "loop": "A torchrun loop",
    "trainer": "Hugging Face's Trainer",
    "lightning": "Lightning",
}
LANES, EPOCHS, SAVE_EVERY, KILL_AT = 4, 3, 2, 5
SMALLER = {
    "length=4096": "length=64",
    "lanes=64": f"lanes={LANES}",
    "0.99": "0.9",
    "10000": "10_000",
    "1000": str(SAVE_EVERY),
}
SOURCES = {
    "web": [21, 30, 0, 25, 18, 23, 29, 21, 26, 17, 25, 20, 24],
    "code": [19, 26, 22, 17, 28, 12],
}
TOTAL = sum(map(sum, SOURCES.values()))
# Every token has an id of its own, so a token says which document and shard it came from.
LENGTHS = np.random.default_rng(0).integers(3, 80, TOTAL)
DOCUMENTS = np.split(np.arange(1, LENGTHS.sum() + 1), LENGTHS.cumsum()[:-1])
DOCUMENT_OF = np.concatenate([[-1], np.repeat(np.arange(TOTAL), LENGTHS)])
SHARD_OF = [
    f"{source}/shard.{number:05d}.mds.zstd"
    for source, counts in SOURCES.items()
    for number, count in enumerate(counts)
    for _ in range(count)
]
ON_CPU = {"ACCELERATE_USE_CPU": "true", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
ONE_RANK = Path(__file__).with_name("one_rank.py")


def scaled_down(text):
    for large, small in SMALLER.items():
        text = text.replace(large, small)
    return text


def recipe(heading):
    blocks = code_blocks(PAGE, "python", "The loader") + code_blocks(PAGE, "python", heading)
    if heading == HEADINGS["loop"]:
        blocks += code_blocks(PAGE, "python", "A validation loss for each source")
    return list(map(scaled_down, blocks))


@pytest.fixture(scope="module")
def corpus(mdsfs, module_mount, tmp_path_factory):
    """`mounts` are those of the two ranks, each with a key of its own. `spare` serves the rest."""
    folder = tmp_path_factory.mktemp("corpus")
    samples = iter({"input_ids": document} for document in DOCUMENTS)
    for source, counts in SOURCES.items():
        own = [next(samples) for _ in range(sum(counts))]
        columns = {"input_ids": "ndarray:uint32"}
        write_mds(folder / source, columns, own, per_shard=counts, compression="zstd")
    with FaultyStore(folder) as store:
        sources, scan = [store / name for name in SOURCES], folder / "corpus.scan"
        mdsfs("scan", *sources, scan_file=scan, cache_dir=folder / "scan cache")
        # With fewer downloads than shards, a reader may cancel a prefetch, which is repeated.
        options = {"max_downloads": len(set(SHARD_OF))}
        *mounts, spare = (
            module_mount(*sources, scan_file=scan, env={"AWS_ACCESS_KEY_ID": f"NODE{n}"}, **options)
            for n in range(3)
        )
        held_out = np.load(spare / "select/slice=0.9:1/order.npy").tolist()
        assert 0.05 < len(held_out) / TOTAL < 0.15
        yield SimpleNamespace(mounts=mounts, spare=spare, store=store, held_out=held_out)


@pytest.fixture(scope="module")
def pythons():
    """For each release of transformers, a `Forks` that has imported it."""
    need("peers")
    start = f"import runpy, mdsfs_loader.hf\nmain = runpy.run_path({str(ONE_RANK)!r})['main']\n"
    with ExitStack() as stack:
        found = {4: stack.enter_context(Forks(start + "import lightning", ON_CPU))}
        for version in 5, 5.3:
            folder = TOOLS / f"transformers-{version}"
            need(folder.exists(), f"transformers {version}: run scripts/setup --all")
            found[version] = stack.enter_context(Forks(start, ON_CPU | {"PYTHONPATH": folder}))
        yield found


def as_rank(job, rank, world):
    import os

    os.environ |= dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank))
    os.environ |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(world))
    # The process group is made through a file, so nothing uses this address.
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
    main(job)  # noqa: F821


def ending_of(call):
    try:
        call.result()
    except EOFError:
        return "killed"
    except AssertionError as error:
        return str(error)
    return "finished"


def torchrun(peers, job):
    # With files for the rendezvous and the group, nothing listens but gloo, and that on loopback.
    command = [peers.python, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--rdzv-id=job"]
    command += [f"--rdzv-endpoint={job['folder']}/rendezvous", "--local-addr=127.0.0.1"]
    settings = peers_environment(ON_CPU | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"})
    with subprocess.Popen([*command, ONE_RANK, json.dumps(job)], env=settings) as process:
        try:
            assert process.wait(400) == 0
        finally:
            with suppress(ProcessLookupError):
                process.terminate()


@pytest.fixture(
    scope="module",
    params=[("loop", 4), ("trainer", 4), ("trainer", 5), ("lightning", 4)],
    ids="{0[0]}-{0[1]}".format,
)
def runs(request, corpus, pythons, peers, tmp_path_factory):
    """Each run is a list of its ranks' reports, which have their `steps`."""
    name, version = request.param
    top = tmp_path_factory.mktemp(name)

    def run(title, folder, world=2, kill_at=None, mounts=corpus.mounts):
        (top / folder).mkdir(exist_ok=True)
        job = {"recipe": name, "name": title, "folder": str(top / folder), "kill_at": kill_at}
        job |= {"mounts": list(map(str, mounts)), "spare_mount": str(corpus.spare)}
        job["code"] = recipe(HEADINGS[name])
        if (name, title) == ("loop", "resumed"):
            torchrun(peers, job)
        else:
            calls = [pythons[version].start(as_rank, job, rank, world) for rank in range(world)]
            # When one rank fails, so does the other, so show both.
            endings = list(map(ending_of, calls))
            assert endings == ["killed" if kill_at else "finished"] * world, "\n".join(endings)
        return [report(top / folder / f"{title}.{rank}", kill_at) for rank in range(world)]

    def report(stem, was_killed):
        steps = list(map(json.loads, Path(f"{stem}.jsonl").read_text().splitlines()))
        ending = {} if was_killed else json.loads(Path(f"{stem}.json").read_text())
        return SimpleNamespace(steps=steps, **ending)

    unbroken, killed = run("unbroken", "unbroken"), run("killed", "same", kill_at=KILL_AT)
    shutil.copytree(top / "same", top / "other", symlinks=True)
    return SimpleNamespace(
        recipe=name,
        unbroken=unbroken,
        killed=killed,
        resumed=run("resumed", "same"),
        shrunk=run("shrunk", "other", world=1, kill_at=KILL_AT + 8, mounts=[corpus.spare]),
        grown=run("grown", "other"),
    )


def saved(run):
    """The steps of a killed run that its last checkpoint holds."""
    return [step for rank in run for step in rank.steps[:-1]]


def steps_of(run):
    return [step for rank in run for step in rank.steps]


def rows_of(steps, key="input_ids"):
    return np.concatenate([step[key] for step in steps])


def assert_each_token_once_an_epoch(steps, corpus):
    rows = rows_of(steps)
    wanted = [DOCUMENTS[number] for number in range(TOTAL) if number not in corpus.held_out]
    assert np.array_equal(np.sort(rows[rows > 0]), np.concatenate(wanted).repeat(EPOCHS))


def test_every_token_of_the_split_is_trained_on_once_an_epoch(runs, corpus):
    assert_each_token_once_an_epoch(steps_of(runs.unbroken), corpus)
    first, second = runs.unbroken
    assert len(first.steps) == len(second.steps)
    assert first.weights == second.weights and np.isfinite(first.weights).all()


def test_every_step_of_every_rank_has_a_loss_and_a_gradient(runs):
    steps = steps_of(runs.unbroken)
    assert all(0 < step[key] < math.inf for step in steps for key in ("loss", "gradient"))


def test_a_resumed_run_sees_and_learns_what_an_unbroken_one_did(runs):
    for unbroken, killed, resumed in zip(runs.unbroken, runs.killed, runs.resumed, strict=True):
        assert len(killed.steps) == KILL_AT
        assert (
            rows_of(killed.steps[:-1] + resumed.steps).tolist() == rows_of(unbroken.steps).tolist()
        )
        np.testing.assert_allclose(resumed.weights, unbroken.weights, rtol=0, atol=1e-6)


def test_a_run_that_shrinks_and_grows_trains_on_each_token_once_an_epoch(runs, corpus):
    assert_each_token_once_an_epoch(
        saved(runs.killed) + saved(runs.shrunk) + steps_of(runs.grown), corpus
    )
    first, second = runs.grown
    assert first.weights == second.weights
    if runs.recipe == "trainer":
        assert (first.epoch, first.rate) == (EPOCHS, 0)
    if runs.recipe == "lightning":
        assert first.last_batches[-1] and sum(first.last_batches) == EPOCHS


def test_each_node_fetches_only_its_own_shards_and_each_once(runs, corpus):
    for node, rank in enumerate(runs.unbroken):
        rows = rows_of(rank.steps)
        needed = {SHARD_OF[number] for number in DOCUMENT_OF[rows[rows > 0]]}
        gets = corpus.store.gets()
        fetched = [get.name for get in gets if f"NODE{node}/" in get.headers["authorization"]]
        assert len(fetched) == len(set(fetched))
        # The lanes of the validation plan end at other shards.
        assert needed <= set(fetched) and len(fetched) <= len(set(SHARD_OF)) / 2 + LANES


def test_validation_takes_each_held_out_label_once(runs):
    for rank in runs.unbroken + runs.grown:
        assert rank.validation == pytest.approx(rank.true_validation, rel=1e-5)
        if runs.recipe == "loop":
            assert rank.by_source == pytest.approx(rank.true_by_source, rel=1e-5)
        if runs.recipe == "trainer":
            assert sorted(rank.predicted_labels) == sorted(rank.true_labels)


def attention_of(kinds):
    """For each model: whether a document alone has other logits, and what the check says."""
    import torch
    import transformers
    from mdsfs_loader import causal_lm
    from mdsfs_loader.hf import check_attention

    def logits(model, rows, lengths, flatten):
        batch = {"tokens": rows, "lengths": list(map(torch.tensor, lengths))}
        return model(**causal_lm(batch, flatten)).logits.flatten(0, 1).detach()

    results = []
    for kind, attention, flatten in kinds:
        torch.manual_seed(0)
        sizes = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2}
        sizes |= {"intermediate_size": 32, "vocab_size": 64, "pad_token_id": 0}
        sizes |= {"num_key_value_heads": 2, "ffn_dim": 32, "word_embed_proj_dim": 32}
        config = transformers.AutoConfig.for_model(kind, **sizes)
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
        try:
            check_attention(model, flatten=flatten)
            verdict = "passes"
        except RuntimeError as error:
            verdict = str(error)
        assert all(module.training for module in model.modules())
        rows = torch.randint(1, 64, (2, 12))
        packed = logits(model.eval(), rows, [[5, 7], [3, 6]], flatten)
        # The start of each row's second document, with no document before it and no later token.
        alone = [logits(model, row[None], [[4]], flatten) for row in (rows[0, 5:9], rows[1, 3:7])]
        distance = (torch.cat([packed[5:9], packed[15:19]]) - torch.cat(alone)).abs().max()
        results.append((bool(distance > 1e-5), verdict))
    return results


@pytest.mark.parametrize("version", [4, 5])
def test_no_token_sees_a_later_one_or_another_document(pythons, version):
    kinds = list(product(["llama", "qwen2", "mixtral"], ["sdpa", "eager"], [False, True]))
    assert pythons[version](attention_of, kinds) == [(False, "passes")] * len(kinds)


def check_flex_attention():
    import transformers
    from mdsfs_loader.hf import check_attention

    sizes = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1, "vocab_size": 64}
    config = transformers.LlamaConfig(intermediate_size=32, **sizes)
    kind = {"attn_implementation": "flex_attention"}
    check_attention(transformers.AutoModelForCausalLM.from_config(config, **kind))


@pytest.mark.parametrize("version", [4, 5])
def test_flex_attention_passes_the_check(pythons, version):
    assert pythons[version](check_flex_attention) is None


def test_check_attention_raises_for_models_that_leak(pythons):
    kinds = list(product(["falcon", "opt", "olmoe", "stablelm", "bert"], ["eager"], [False]))
    for (kind, *_), (leaks, verdict) in zip(kinds, pythons[4](attention_of, kinds), strict=True):
        assert leaks
        assert ("sees later tokens" if kind == "bert" else "sees other documents") in verdict


def hybrids_in_bfloat16():
    import torch
    import transformers
    from mdsfs_loader.hf import check_attention

    sizes = {"hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
    sizes |= {"num_hidden_layers": 2, "intermediate_size": 32, "vocab_size": 64}
    mamba = {"mamba_n_heads": 2, "mamba_d_head": 32, "mamba_d_state": 4, "mamba_chunk_size": 8}
    kinds = {
        "llama": {},
        "mixtral": {},
        "lfm2": {"full_attn_idxs": [1]},
        "jamba": {"num_experts": 2, "use_mamba_kernels": False, "attn_layer_offset": 1},
        "falcon_h1": mamba | {"mamba_d_ssm": 64},
        "bamba": mamba | {"attn_layer_indices": [1]},
    }
    verdicts = {}
    for kind, more in kinds.items():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(kind, **sizes, **more)
        model = transformers.AutoModelForCausalLM.from_config(config).bfloat16()
        for flatten in False, True:
            try:
                verdicts[kind, flatten] = check_attention(model, flatten=flatten)
            except RuntimeError as error:
                verdicts[kind, flatten] = str(error)
    return verdicts


def test_check_attention_finds_the_small_leaks_of_hybrid_models(pythons):
    for (kind, _), verdict in pythons[4](hybrids_in_bfloat16).items():
        assert verdict is None if kind in ("llama", "mixtral") else "by seq_idx" in verdict, kind


def train_a_model_that_leaks(path, folder):
    from mdsfs_loader import Loader, causal_lm
    from mdsfs_loader.hf import Trainer
    from transformers import OPTConfig, OPTForCausalLM, TrainingArguments

    def transform(batch):
        return causal_lm(batch | {"input_ids": batch["input_ids"].long() % 64})

    sizes = {"hidden_size": 8, "ffn_dim": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
    model = OPTForCausalLM(OPTConfig(vocab_size=64, **sizes))
    settings = TrainingArguments(folder, max_steps=1, report_to=[])
    loader, results = Loader(path, 2, transform=transform), []
    for options in {}, {"check_attention": False}:
        try:
            results.append(Trainer(model, settings, train_dataset=loader, **options).train()[0])
        except RuntimeError as error:
            results.append(str(error))
    return results


def test_trainer_checks_the_attention_unless_it_is_told_not_to(pythons, corpus, tmp_path):
    rows = str(corpus.spare / "packed/length=64")
    refusal, steps = pythons[4](train_a_model_that_leaks, rows, str(tmp_path))
    assert "sees other documents" in refusal and "check_attention=False" in refusal
    assert steps == 1


def train_a_regression(path, folder):
    """Returns the samples of each of several runs on one rank, or the run's error."""
    import os
    from types import SimpleNamespace

    import torch
    from mdsfs_loader import Loader
    from mdsfs_loader.hf import Trainer
    from transformers import TrainingArguments

    class Model(torch.nn.Linear):
        def forward(self, numbers):
            self.seen += numbers.tolist()
            return {"loss": super().forward(torch.ones(1)).sum()}

    def run(size, resume=None, place=(0, 1), parallel=None, **arguments):
        rank, world_size = place
        loader = Loader(path, size, rank=rank, world_size=world_size)
        loader.transform = lambda batch: {"numbers": batch["__index__"]}
        model = Model(1, 1)
        model.seen = []
        settings = TrainingArguments(folder, save_steps=1, report_to=[], **arguments)
        trainer = Trainer(model, settings, train_dataset=loader)
        if parallel:
            trainer.accelerator.state.parallelism_config = SimpleNamespace(**parallel)
        try:
            trainer.train(resume and f"{folder}/{resume}")
        except ValueError as error:
            return str(error)
        return model.seen

    results = {"two epochs": run(4, num_train_epochs=2)}
    results["from the second"] = run(3, "checkpoint-4", num_train_epochs=2)
    results["between the two"] = run(3, "checkpoint-3", num_train_epochs=2)
    results["finished"] = run(3, "checkpoint-3", num_train_epochs=1)
    results["max_steps"] = run(2, "checkpoint-1", max_steps=3)
    os.remove(f"{folder}/checkpoint-1/mdsfs_loader.json")
    results["no state"] = run(2, "checkpoint-1")
    results["ignored"] = run(2, "checkpoint-1", max_steps=2, ignore_data_skip=True)
    results["world"] = run(2, place=(0, 2))
    results["context"] = run(2, parallel={"cp_size": 2})
    results["sequence"] = run(2, parallel={"sp_size": 2})
    return results


@pytest.mark.parametrize("version", [4, 5])
def test_trainer_counts_epochs_and_steps_across_batch_sizes(pythons, mount, tmp_path, version):
    mounted = mount(write_mds(tmp_path / "data", {"n": "int"}, [{"n": 0}] * 10))
    results = pythons[version](train_a_regression, str(mounted), str(tmp_path / "run"))
    assert "set ignore_data_skip=True" in results.pop("no state")
    assert "give it the data-parallel rank" in results.pop("world")
    assert "context parallelism drops the mask" in results.pop("context")
    assert "sequence parallelism" in results.pop("sequence")
    assert results == {
        "two epochs": [*range(10)] * 2,
        "from the second": [*range(4, 10)],
        "between the two": [*range(10)],
        "finished": [],
        "max_steps": [4, 5, 6, 7],
        "ignored": [0, 1],
    }


@pytest.fixture(scope="module")
def numbers(module_mount, tmp_path_factory):
    return module_mount(numbered(tmp_path_factory.mktemp("numbers"))) / "shuffled/seed=1,lanes=4"


@pytest.fixture
def toy(pythons, numbers, tmp_path):
    """`toy(kind, world, ...)` goes on from the last checkpoint, and gives rank 0's report.

    Its `rows` are those of all ranks, step after step.
    """
    turns = count()

    def run(kind, world=1, **options):
        framework, version = kind
        job = {"framework": framework, "path": str(numbers), "folder": str(tmp_path)}
        job |= {"turn": next(turns), "world": world, **options}
        calls = [pythons[version].start(toy_run, rank=rank, **job) for rank in range(world)]
        reports = [call.result() for call in calls]
        steps = zip(*(report["batches"] for report in reports), strict=True)
        rows = [n for batches in steps for batch in batches for n in batch]
        return SimpleNamespace(rows=rows, **reports[0])

    return run


TRAINERS, LIGHTNING = [("trainer", 4), ("trainer", 5.3), ("trainer", 5)], ("lightning", 4)
each_of = partial(pytest.mark.parametrize, "kind", ids="{0[0]}-{0[1]}".format)


def assert_epochs(rows, number=3):
    epochs = [rows[first : first + SAMPLES] for first in range(0, len(rows), SAMPLES)]
    assert list(map(sorted, epochs)) == [list(range(SAMPLES))] * number
    assert len({frozenset(epoch[:16]) for epoch in epochs}) == number


@each_of([*TRAINERS, LIGHTNING])
def test_three_epochs_survive_crashes_in_and_between_epochs_on_any_world_size(toy, kind):
    """An epoch has four optimizer steps of 24 samples, and one of 5."""
    two, one = {"world": 2, "accumulate": 3}, {"world": 1, "accumulate": 6}
    stages = (two, 2), (two, 5), (two, 7), (one, 10), (two, None)
    runs = [toy(kind, crash_at=step, **cluster) for cluster, step in stages]
    assert_epochs([n for run in runs for n in run.rows])
    rates = [rate for run in runs for rate in run.rates]
    assert rates == pytest.approx([1 - step / 15 for step in range(15)])
    assert runs[-1].last_checkpoint == 15
    validations = [rows for run in runs if run.world == 2 for rows in run.validations]
    assert len(validations) > 1 and validations == validations[:1] * len(validations)


@each_of(TRAINERS)
def test_trainer_ends_its_schedule_with_the_data_on_another_batch_size(toy, kind):
    first = toy(kind, accumulate=3, crash_at=2, epochs=2)
    # 77 samples are 11 batches of 7, and 101 are 15.
    rest = toy(kind, size=7, accumulate=4, epochs=2, counts_tokens=kind[1] == 4)
    assert_epochs(first.rows + rest.rows, 2)
    assert rest.rates[1:] == pytest.approx([1 - step / 9 for step in range(3, 9)])
    assert rest.last_checkpoint == 9


@each_of(TRAINERS[1:2])
def test_trainer_needs_no_option_for_batches_of_one(toy, kind):
    """Every sample moves the weight by as much, whether or not the other rank has a stand-in."""
    run = toy(kind, world=2, size=1, epochs=1, saves_every=100)
    assert sorted(n for n in run.rows if n >= 0) == list(range(SAMPLES))
    assert run.weight == pytest.approx(-sum(run.rates) + run.rates[-1] / 2)


@each_of([TRAINERS[1], LIGHTNING])
def test_a_callback_can_skip_steps(toy, kind):
    run = toy(kind, epochs=1, accumulate=3, skip_at=2, saves_every=100 if "trainer" in kind else 1)
    whole = toy(kind, epochs=1, accumulate=3, is_new=True).rows
    assert run.rows == whole[:24] + whole[40:]
    assert (run.last_checkpoint, len(run.validations)) == (8, 1)


def test_lightning_gives_each_short_epoch_its_own_order(toy, numbers):
    orders = [np.load(f"{numbers},epoch={epoch}/order.npy") for epoch in range(5)]
    firsts = [n for order in orders for lane in range(3) for n in order[lane:16:4]]
    options = {"epochs": 5, "limit_train_batches": 3}
    runs = [toy(LIGHTNING, crash_at=step, **options) for step in (4, 9, None)]
    assert [n for run in runs for n in run.rows] == firsts


@pytest.mark.parametrize("max_steps", [-1, 1000])
@pytest.mark.parametrize("estimates", [False, True])
def test_lightning_resumes_a_checkpoint_from_after_an_epoch(toy, estimates, max_steps):
    options = {"saves_every": None, "estimates": estimates, "max_steps": max_steps}
    first, rest = (toy(LIGHTNING, crash_at=step, **options) for step in (26, None))
    assert_epochs(first.rows + rest.rows)
    assert rest.last_checkpoint == 78


@pytest.mark.parametrize("estimates", [False, True])
def test_lightning_trains_the_rest_after_it_was_told_to_stop(toy, estimates):
    """It stops one batch into its third step, and that batch's gradient is lost."""
    options = {"epochs": 1, "accumulate": 2, "saves_every": 1000, "estimates": estimates}
    first, rest = toy(LIGHTNING, stop_at=5, **options), toy(LIGHTNING, **options)
    assert_epochs(first.rows[:16] + rest.rows, 1)
    assert len(first.rates + rest.rates) == 13


@each_of([TRAINERS[1], LIGHTNING])
@pytest.mark.parametrize("saves_every", [1, 1000])
def test_a_finished_run_goes_on_in_a_longer_plan(toy, kind, saves_every):
    options = {"epochs": 1, "saves_every": saves_every, "estimates": False}
    runs = [toy(kind, keys=f",until={until}", **options) for until in (30, 30, SAMPLES)]
    assert [len(run.rows) for run in runs] == [30, 0, SAMPLES - 30]
    assert_epochs(runs[0].rows + runs[2].rows, 1)


def without_a_private_name(path):
    import lightning
    import transformers
    from mdsfs_loader import Loader
    from mdsfs_loader.hf import Trainer

    class Module(lightning.LightningModule):
        training_step = configure_optimizers = lambda *_: None

    del transformers.Trainer._save_checkpoint
    del lightning.pytorch.loops._TrainingEpochLoop.restarted_on_train_batch_end
    errors, fitter = [], lightning.Trainer(barebones=True, max_epochs=1)
    for start in Trainer, lambda: fitter.fit(Module(), Loader(path, 4)):
        try:
            start()
        except RuntimeError as error:
            errors.append(str(error))
    return errors


def test_a_release_that_lacks_a_name_that_we_lean_on_is_refused(pythons, numbers):
    trainer, lightning = pythons[4](without_a_private_name, str(numbers))
    assert "has no _save_checkpoint" in trainer and "restarted_on_train_batch_end" in lightning


def test_lightning_refuses_a_resume_that_its_schedule_does_not_fit(toy):
    first = toy(LIGHTNING, crash_at=10)
    with pytest.raises(AssertionError, match=r"has 4 samples in an optimizer step, and this .* 8"):
        toy(LIGHTNING, size=8)
    assert_epochs(first.rows + toy(LIGHTNING, size=8, estimates=False).rows)
