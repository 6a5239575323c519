"""`mdsfs info`: what a dataset holds, from its index alone."""

from collections.abc import Mapping, Sequence
from typing import Any

from mdsfs.cli.flags import command, json_flag, sources_argument, with_options
from mdsfs.cli.output import say, say_json, say_table
from mdsfs.cli.running import run
from mdsfs.options import Options
from mdsfs.watch.wording import counted, size_text

_SOURCES_SHOWN = 10
_READERS = {
    "npy": "numpy.load({})",
    "txt": 'open({}, "rb").read().decode()',
    "json": "json.load(open({}))",
}


@command("info", "mdsfs info s3://bucket/corpus", "mdsfs info ./corpus --json | jq -r .fingerprint")
@sources_argument
@json_flag
@with_options()
def info(sources: Sequence[str], as_json: bool, options: Options) -> None:
    """Describe a dataset. Only its index is read."""
    from mdsfs.cache.space import smallest_budget
    from mdsfs.scan.finding import peek_scan
    from mdsfs.shards.versions.choice import read_dataset
    from mdsfs.views.summary import describe
    from mdsfs.views.tokens.folder import describe_tokens

    dataset = run(lambda: read_dataset(sources, options))
    summary = describe(dataset)
    if as_json:
        say_json(
            summary | {"tokens": describe_tokens(dataset, run(lambda: peek_scan(dataset, options)))}
        )
        return
    urls = [source.url for source in dataset.sources]
    if len(urls) > _SOURCES_SHOWN + 1:
        urls[_SOURCES_SHOWN:] = [f"and {len(urls) - _SOURCES_SHOWN:,} more"]
    smallest = smallest_budget(dataset, range_reads=options.range_reads)
    # Some LitData indexes give no stored size, and only a low estimate of the raw size.
    qualifier = (
        "" if all(source.index.exact_raw_sizes for source in dataset.sources) else "probably over "
    )
    stored = dataset.stored_sizes
    say_table(
        [
            *(("" if number else "source", url) for number, url in enumerate(urls)),
            ("format", dataset.format),
            ("fingerprint", dataset.fingerprint),
            ("samples", f"{dataset.num_samples:,} in {counted(dataset.num_shards, 'shard')}"),
            ("stored size", "not in the index" if -1 in stored else size_text(int(stored.sum()))),
            ("raw size", qualifier + size_text(int(dataset.raw_sizes.sum()))),
            ("smallest cache", qualifier + _cache_text(smallest) if smallest else "none is needed"),
        ]
    )
    columns = summary["columns"]
    if columns and dataset.num_samples:
        say()
        rows = [
            (name, c["encoding"], c.get("dtype") or "", c["path"]) for name, c in columns.items()
        ]
        say_table([("column", "encoding", "dtype", "path"), *rows])
        say()
        say("To read sample i, once it is mounted on the folder `mount`:")
        say(f"  {_example_code(columns)}")


def _cache_text(size: int) -> str:
    return f"{size_text(size)} (--cache-size {-(-size // 1024)}K)"


def _example_code(columns: Mapping[str, Mapping[str, Any]]) -> str:
    paths = [column["path"] for column in columns.values()]
    path = next((path for path in paths if path.endswith(".npy")), paths[0])
    numbered = path.replace("/{bucket:", "/{i // 10000:").replace("/{index:", "/{i:")
    expression = "f" + repr("{mount}/" + numbered)
    return _READERS.get(path.rpartition(".")[2], 'open({}, "rb").read()').format(expression)
