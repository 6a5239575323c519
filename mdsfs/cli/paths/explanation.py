"""What `mdsfs explain` says of a path, as JSON and as text."""

import json
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

from mdsfs.cli.output import say, say_table
from mdsfs.cli.paths.reading import Job, Reading
from mdsfs.cli.paths.steps import MountPath, PathStep
from mdsfs.plans.packing import parse_packing
from mdsfs.watch.wording import counted, size_text

_RANGES = ("slice", "range")


def explanation(path: MountPath, job: Job) -> dict[str, Any]:
    reading, last = Reading(path), path.steps[-1].description
    urls, packed = _urls(path.top.description), path.last("packed").description
    return {
        "mount": str(path.top.folder),
        "mount_samples": path.top.description["num_samples"],
        "steps": [
            {"step": step.kind, "keys": _keys(step), "samples": step.description["num_samples"]}
            for step in path.steps[1:]
        ],
        "tokenizer": path.last("select").description["tokenizer"],
        "long_documents": packed.get("num_long_documents"),
        "dropped_tokens": packed.get("num_dropped_tokens"),
        "new_order_each_epoch": last.get("epoch_path") is not None,
        "sources": [each | {"urls": urls[each["source"]]} for each in reading.sources()],
        "phases": reading.phases(),
        "ranks": job.ranks,
        "nodes": job.nodes,
        "batch_size": job.batch_size,
        "shards": last["num_shards"],
        "lanes": reading.lanes,
        "lanes_per_node": job.lanes_per_node(reading.lanes),
        **(reading.mixing(job) or {"shards_per_batch": None, "shards_per_step": None}),
        "cache_bytes_per_node": reading.cache_bytes(job),
        "cache_budget": json.loads((path.top.folder / "status.json").read_bytes())["cache_budget"],
    }


def _urls(top: Mapping[str, Any]) -> list[list[str]]:
    """Returns the folders of each SOURCE that have any samples."""
    stops = list(accumulate(top["source_counts"]))
    urls: list[list[str]] = [[] for _ in stops]
    for folder in top["sources"]:
        if folder["count"]:
            urls[bisect_right(stops, folder["first"])].append(folder["url"])
    return urls


def _keys(step: PathStep) -> dict[str, Any]:
    """`dataset.json` leaves out some keys that have their defaults."""
    description = step.description
    if step.kind == "select":
        return dict(description["selection"])
    if step.kind == "packed":
        keys = {"bos": None, "fit": "cut", "long": "cut", **description["packing"]}
        keys |= {"partial": parse_packing(step.folder.name).partial}
        first = "length", "columns" if "columns" in keys else "column", "bos", "eos", "pad"
        return {key: keys[key] for key in (*first, "fit", "long", "seed", "partial", "version")}
    keys = {"seed": None, "epoch": 0, **description["plan"]}
    phase = keys.pop("phases", [{}])[-1]
    return dict(phase) if step.kind == "then" else keys | phase


def say_explanation(found: Mapping[str, Any]) -> None:
    steps, noun = [(found["mount"], counted(found["mount_samples"], "sample"))], "sample"
    for step in found["steps"]:
        noun = "row" if step["step"] == "packed" else noun
        keys = (f"{k}={_spelt(k, v)}" for k, v in step["keys"].items() if v is not None)
        steps.append((f"{step['step']}/{','.join(keys)}", counted(step["samples"], noun)))
    say_table([(count, name) for name, count in steps])
    if facts := found["tokenizer"]:
        ends = [f"{key} {facts[key]}" for key in ("bos", "eos") if facts[key] is not None]
        stored = f", and each document is stored with the {' and '.join(ends)}" * bool(ends)
        say(f"The tokenizer is {facts['name']}{stored}.")
    if long := found["long_documents"]:
        lost = found["dropped_tokens"]
        fate = f"{counted(lost, 'token')} left out" if lost else "cut into several rows"
        say(f"Longer than a row: {counted(long, 'document')} ({fate}).")
    if found["new_order_each_epoch"]:
        say("The plan's name has no epoch, so each iteration of a Loader has a new order.")
    _say_sources(found, noun)
    say()
    job = [counted(found["ranks"], "rank"), counted(found["nodes"], "node")]
    say(f"For {' on '.join(job)}, with batches of {found['batch_size']:,}:")
    if found["shards_per_batch"] is None:
        say(f"  There are too few {noun}s for one whole step.")
    else:
        batch, step = found["shards_per_batch"], found["shards_per_step"]
        say(f"  On average, a batch mixes {batch:,} shards, and a step {step:,}.")
    say(
        f"  A node reads {found['lanes_per_node']:,} of {counted(found['lanes'], 'lane')}, and "
        f"needs a cache of {size_text(found['cache_bytes_per_node'])}. "
        f"This mount's is {size_text(found['cache_budget'])}."
    )
    if found["lanes"] > found["shards"] * found["ranks"] > 0:
        say("  The data is hardly shuffled: use fewer lanes than shards.")
    if found["lanes"] % found["ranks"] and found["nodes"] > 1:
        say("  Every node fetches every shard: use a plan whose lanes are a multiple of the ranks.")


def _say_sources(found: Mapping[str, Any], noun: str) -> None:
    names = {each["source"]: _name(each["urls"]) for each in found["sources"]}
    parts = [(f"phase {n}", each["sources"]) for n, each in enumerate(found["phases"], 1)]
    parts = [*parts, ("all", found["sources"])] if len(parts) > 1 else [("", found["sources"])]
    rows = [("", "source", f"{noun}s", "tokens", "passes", "")]
    for title, sources in parts:
        for place, each in enumerate(sources):
            tokens = "unknown" if each["tokens"] is None else f"{each['tokens']:,}"
            passes = f"{each['passes']:,.2f}" if each["passes"] >= 0.1 else f"{each['passes']:.2g}"
            source = each["source"]
            figures = f"{each['samples']:,}", tokens, passes
            rows.append((title * (not place), str(source), *figures, names[source]))
    say()
    say_table([row[len(parts) == 1 :] for row in rows])


def _name(urls: Sequence[str]) -> str:
    return "".join(urls[:1]) + f" and {len(urls) - 1:,} more" * (len(urls) > 1)


def _spelt(key: str, value: object) -> str:
    """Returns a value as a folder's name has it."""
    if isinstance(value, list):
        return (":" if key in _RANGES else "+").join(_spelt(key, each) for each in value)
    return str(value).lower() if isinstance(value, bool) else str(value).removesuffix(".0")
