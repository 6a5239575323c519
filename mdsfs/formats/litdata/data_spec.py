"""Names the leaves of a `data_spec`, the tree that every sample of a dataset follows."""

import json
from collections.abc import Iterator
from typing import Any

import msgspec

from mdsfs.errors import DatasetError

Path = tuple[str, ...]

_MAX_SPEC_LENGTH = 16 << 20
_MAPPINGS = ("builtins.dict", "collections.OrderedDict", "collections.defaultdict")


class _Node(msgspec.Struct, gc=False):
    type: str | None
    context: Any
    children_spec: "list[_Node]"


def leaf_paths(data_spec: str) -> list[Path]:
    """Returns the keys and positions that lead to each leaf, in the order of the stored leaves."""
    if len(data_spec) > _MAX_SPEC_LENGTH:
        raise DatasetError(f"the data_spec is over the limit of {_MAX_SPEC_LENGTH >> 20} MiB")
    try:
        protocol, root = msgspec.json.decode(data_spec, type=tuple[int, _Node])
        if protocol != 1:
            raise ValueError(f"it follows protocol {protocol}, and mdsfs reads 1")
        return list(_walk(root, ()))
    except (ValueError, msgspec.DecodeError) as error:
        raise DatasetError(f"the index's data_spec cannot be read: {error}") from None


def column_name(path: Path) -> str:
    return ".".join(path) if path else "value"


def _walk(node: _Node, path: Path) -> Iterator[Path]:
    if node.type is None:
        yield path
        return
    for key, child in zip(_keys(node), node.children_spec, strict=True):
        yield from _walk(child, (*path, key))


def _keys(node: _Node) -> list[str]:
    if node.type not in _MAPPINGS:
        return [str(position) for position in range(len(node.children_spec))]
    context = node.context
    if isinstance(context, str):
        context = json.loads(context)
    if isinstance(context, dict):
        context = context.get("dict_context")
    if not isinstance(context, list) or len(context) != len(node.children_spec):
        raise ValueError("a mapping's keys do not match its values")
    keys = [str(key) for key in context]
    "".join(keys).encode()  # This refuses half a surrogate pair, which JSON allows in a key.
    return keys
