"""Imports the function that --map names."""

import importlib
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import xxhash

from mdsfs.convert.inputs.model import Record
from mdsfs.errors import UsageError


def load_function(name: str) -> tuple[Callable[[Record], Any], str]:
    """Returns the function that --map names, and a hash of its module's file."""
    module_name, _, function_name = (part.strip() for part in name.rpartition(":"))
    if not (module_name and function_name):
        raise UsageError(f"--map takes MODULE:FUNCTION, such as clean:keep_english, not {name!r}")
    folder = ""
    if module_name.endswith(".py"):
        folder, module_name = os.path.split(os.path.expanduser(module_name.removesuffix(".py")))
    sys.path.insert(0, os.path.abspath(folder))
    try:
        module = importlib.import_module(module_name)
    except (Exception, SystemExit) as error:
        raise UsageError(f"--map cannot import {module_name!r}: {error!r:.500}") from None
    function = getattr(module, function_name, None)
    source = getattr(module, "__file__", None)
    if not callable(function):
        raise UsageError(f"--map: {source or module_name} has no function {function_name!r}")
    has_file = source and os.path.isfile(source)
    return function, xxhash.xxh3_64_hexdigest(Path(str(source)).read_bytes()) if has_file else ""
