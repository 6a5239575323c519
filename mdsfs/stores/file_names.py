"""Tells from a file's name whether it holds records."""

import re

is_parquet = re.compile(r".*\.(parquet|parq|pq)", re.IGNORECASE | re.DOTALL).fullmatch
is_json_lines = re.compile(
    r".*\.(jsonl?|ndjson|jsonlines)(\.(gz|zstd?))?", re.IGNORECASE | re.DOTALL
).fullmatch
