"""`mdsfs stats`: samples, tokens and lengths for each source and column."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from mdsfs.cli.flags import command, json_flag, sources_argument, with_options
from mdsfs.cli.output import say, say_json, say_table
from mdsfs.cli.running import run
from mdsfs.options import Options
from mdsfs.watch.counters import Counters
from mdsfs.watch.wording import size_text

_BAR_WIDTH = 40
_UNKNOWN = "?"
_Figures = Mapping[str, Any]


@command(
    "stats",
    "mdsfs scan s3://bucket/corpus && mdsfs stats s3://bucket/corpus",
    "mdsfs stats ./corpus --json | jq .total.columns.input_ids.tokens",
)
@sources_argument
@json_flag
@with_options()
def stats(sources: Sequence[str], as_json: bool, options: Options) -> None:
    """Count the samples, bytes and tokens, and show the lengths.

    The figures come from the scan, and no shard is fetched. Without a scan, it shows what the
    index knows. --json has every column's figures for each source.
    """
    report = run(partial(_gather, sources, options))
    if as_json:
        say_json(report)
        return
    parts = {str(number): source for number, source in enumerate(report["sources"])}
    parts |= {"total": report["total"]} if len(parts) > 1 else {}
    say_table(
        [("source", "samples", "shards", "stored", "raw", "url"), *map(_source_row, parts.items())]
    )
    others = dict(report["total"]["columns"])
    for name in (main := _main_columns(others)):
        whole = others.pop(name)
        say()
        say(f"{name}, with lengths in {whole['unit']}")
        columns = {n: part["columns"][name] for n, part in parts.items() if name in part["columns"]}
        _say_figures("source", columns, [whole])
        _say_histogram(whole["histogram"] or [])
    if others:
        say()
        say(f"{'other ' * bool(main)}columns, with lengths in bytes")
        _say_figures("column", others, list(others.values()))
    if report["advice"]:
        say()
        say(report["advice"])


async def _gather(sources: Sequence[str], options: Options) -> dict[str, Any]:
    from mdsfs.scan.live import load_scan
    from mdsfs.scan.statistics import statistics
    from mdsfs.shards.opening import open_dataset
    from mdsfs.shards.retry import in_thread

    async with open_dataset(sources, options, Counters()) as opened:
        scans = await load_scan(opened, sources)
        figures = await in_thread(partial(statistics, opened.dataset, await scans.current()))
    scanned = scans.now is not None and not scans.now.differing
    advice = None if scanned else f"The other figures need a scan: run `{scans.command}`"
    return {"scanned": scanned, "advice": advice, **figures}


def _source_row(labelled: tuple[str, _Figures]) -> list[str]:
    label, source = labelled
    counts = _number(source["samples"]), _number(source["shards"])
    sizes = _size(source["stored_bytes"]), _size(source["raw_bytes"])
    return [label, *counts, *sizes, source.get("url", "")]


def _main_columns(columns: Mapping[str, _Figures]) -> list[str]:
    """Returns those to show in full: the token columns or, if there is none, the largest one."""
    from mdsfs.formats.facts import TOKEN_COLUMN

    by_size = sorted(columns, key=lambda name: -(columns[name]["bytes"] or 0))
    largest = [] if any(column["bytes"] is None for column in columns.values()) else by_size[:1]
    tokens = [name for name in by_size if "tokens" in columns[name]]
    return sorted(tokens, key=lambda name: name != TOKEN_COLUMN) or largest


def _say_figures(heading: str, columns: Mapping[str, _Figures], wholes: Sequence[_Figures]) -> None:
    rows = [{heading: label, **_cells(column, wholes)} for label, column in columns.items()]
    if rows:
        say_table([list(rows[0]), *(list(row.values()) for row in rows)], indent=2)


def _say_histogram(bars: Sequence[Mapping[str, int]]) -> None:
    if len(bars) > 1:
        counts = [bar["samples"] for bar in bars]
        say()
        table = [
            [
                f"{bar['from']:,} to {bar['to']:,}" if bar["to"] > 1 else str(bar["to"]),
                _number(count),
                f"{count / sum(counts):.1%}",
                "#" * -(-count * _BAR_WIDTH // max(counts)),
            ]
            for bar, count in zip(bars, counts, strict=True)
        ]
        say_table([["length", "samples", "share", ""], *table], indent=2)


def _cells(column: _Figures, wholes: Sequence[_Figures]) -> dict[str, str]:
    """Has the figures that any of `wholes` has, so that all the rows of a table have the same."""
    known = {
        name: figure for whole in wholes for name, figure in whole.items() if figure is not None
    }
    cells = {"samples": _number(column["samples"]), "bytes": _size(column["bytes"])}
    if "tokens" in column:
        cells["tokens"] = _number(column["tokens"])
    if "mean" in known:
        cells["mean"] = _UNKNOWN if column["mean"] is None else f"{column['mean']:,.1f}"
    for name in known.get("lengths", ()):
        cells[name] = _number((column["lengths"] or {}).get(name))
    if "smallest" in known:
        ids = column["smallest"], column["largest"]
        cells["ids"] = "none" if ids[0] is None else " to ".join(map(_number, ids))
    if any(whole["malformed"] for whole in wholes):
        cells["malformed"] = _number(column["malformed"])
    return cells


def _number(number: int | None) -> str:
    return _UNKNOWN if number is None else f"{number:,}"


def _size(size: int | None) -> str:
    return _UNKNOWN if size is None else size_text(size)
