"""Names the leaves of a `data_spec`, the tree that every sample of a dataset follows."""

import json
from collections.abc import Iterator
from itertools import count
from typing import Any

import msgspec

from mdsfs.errors import DatasetError

Path = tuple[str, ...]

Tree = int | list["Tree"] | dict[str, "Tree"]
"""A part of a sample, in which each leaf is replaced by its number among the stored leaves."""

_MAX_SPEC_LENGTH = 16 << 20
_MAPPINGS = ("builtins.dict", "collections.OrderedDict", "collections.defaultdict")


class _Node(msgspec.Struct, gc=False):
    type: str | None
    context: Any
    children_spec: "list[_Node]"


def read_data_spec(data_spec: str) -> tuple[list[Path], dict[Path, Tree]]:
    """Returns the path to each leaf, in the order of the stored leaves, and the outermost lists."""
    if len(data_spec) > _MAX_SPEC_LENGTH:
        raise DatasetError(f"the data_spec is over the limit of {_MAX_SPEC_LENGTH >> 20} MiB")
    try:
        protocol, root = msgspec.json.decode(data_spec, type=tuple[int, _Node])
        if protocol != 1:
            raise ValueError(f"it follows protocol {protocol}, and mdsfs reads 1")
        lists: dict[Path, Tree] = {}
        _tree(root, (), count(), lists)
        return list(_walk(root, ())), lists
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


def _tree(node: _Node, path: Path, numbers: Iterator[int], lists: dict[Path, Tree]) -> Tree:
    """Adds to `lists` each list that has leaves, and that lies in no other list."""
    if node.type is None:
        return next(numbers)
    is_list = node.type == "builtins.list"
    children = {
        key: _tree(child, (*path, key), numbers, {} if is_list else lists)
        for key, child in zip(_keys(node), node.children_spec, strict=True)
    }
    tree: Tree = children if node.type in _MAPPINGS else list(children.values())
    if is_list and any(_walk(node, path)):
        lists[path] = tree
    return tree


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
