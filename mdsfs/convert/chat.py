"""Renders a conversation by the model's own template, and labels the assistant's turns."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mdsfs.convert.columns import shown
from mdsfs.convert.inputs.model import RecordError, digest
from mdsfs.errors import MdsfsError, UsageError

IGNORED = -100
Message = dict[str, Any]

_SHAREGPT_ROLES = {
    **{role: role for role in ("system", "user", "assistant", "tool")},
    **{"human": "user", "gpt": "assistant", "observation": "tool"},
}
_MARK = "Qzxjv"
"""Text that no template has or changes."""


class ChatEncoder:
    """Its methods raise `RecordError`."""

    def __init__(self, tokenizer: Path) -> None:
        self._tokenizer = _load(tokenizer.parent)
        self.version = digest(self._tokenizer.chat_template)
        self.size = len(self._tokenizer)
        added = self._tokenizer.added_tokens_decoder.values()
        special = sorted((token.content for token in added if token.special), key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, special)) or "(?!)")
        question = [{"role": "user", "content": "Hi"}]
        answered = self._render([*question, {"role": "assistant", "content": _MARK}], None)
        closing = self._special.match(answered.rpartition(_MARK)[2].lstrip())
        self._end_token = closing[0] if closing else None
        """The token that ends an assistant's turn."""
        asked = self._render(question, None, add_generation_prompt=True)
        self._header = asked.removeprefix(self._render(question, None))

    def encode(
        self, messages: Any, tools: Any, system: Any, *, parse: bool
    ) -> tuple[NDArray[np.int64], NDArray[np.int32], bool]:
        """Returns the ids, the labels, and whether a message spells out a special token."""
        messages, tools = _conversation(_parsed(messages), system), _parsed(tools) or None
        spelt = self._special.search(json.dumps([messages, tools], ensure_ascii=False, default=str))
        if spelt and not parse:
            raise RecordError(
                f"a message spells out the special token {spelt[0]!r}, so the turns cannot be told "
                "apart. Drop the record with --map, or give --special-tokens parse"
            )
        text = self._render(messages, tools)
        _check_rendered(tools, text, "tools")
        encoded = self._tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        ids = np.array(encoded["input_ids"], np.int64)
        starts, stops = np.array(encoded["offset_mapping"]).T
        labels = np.full(len(ids), IGNORED, np.int32)
        for start, stop in self._turns(messages, tools, text):
            first, end = stops.searchsorted(start, "right"), starts.searchsorted(stop)
            # A token may take in the space that ends the header, but no more.
            if first >= end or (text[starts[first] : start] + text[stop : stops[end - 1]]).strip():
                raise _not_apart()
            labels[first:end] = ids[first:end]
        return ids, labels, bool(spelt)

    def _turns(self, messages: list[Message], tools: Any, text: str) -> Iterator[tuple[int, int]]:
        """A turn is what the template adds for an answer, once it has prompted for one."""
        for n, message in enumerate(messages):
            # In OpenAI's format, a weight of 0 marks an answer that is not to be learnt.
            if (weight := message.get("weight", 1)) not in (0, 1):
                raise RecordError(f"a message has the weight {shown(weight)}: give it 0 or 1")
            if message["role"] != "assistant" or not weight:
                continue
            so_far = text if n + 1 == len(messages) else self._render(messages[: n + 1], tools)
            # A template cannot render no messages, which a first answer would need.
            prompt = "".join(so_far.partition(self._header or "\0")[:2])
            if n:
                prompt = self._render(messages[:n], tools, add_generation_prompt=True)
            if not (text.startswith(prompt) and so_far.startswith(prompt)):
                raise _not_apart()
            turn, rest = so_far[len(prompt) :], text[len(prompt) :]
            if self._end_token and self._end_token in turn:
                turn = "".join(turn.rpartition(self._end_token)[:2])
                # Some templates keep an answer's reasoning only while it is the last.
                shorter = "".join(rest.partition(self._end_token)[:2])
                if not rest.startswith(turn) and turn.endswith(shorter):
                    turn = shorter
            elif any(turn.rstrip().endswith(token) for token in self._special.findall(turn)):
                turn = turn.rstrip()
            if not rest.startswith(turn):
                raise _not_apart()
            _check_rendered(message.get("tool_calls"), turn, "tool_calls")
            yield len(prompt), len(prompt) + len(turn)

    def _render(self, messages: list[Message], tools: Any, **options: bool) -> str:
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages, tools=tools, tokenize=False, **options
            )
        except Exception as error:  # A template can raise anything.
            raise RecordError(f"the chat template refuses it ({error!r:.300})") from None
        return text


def _not_apart() -> RecordError:
    return RecordError(
        "the assistant's turns cannot be told apart exactly in what the chat template renders. "
        "Make input_ids and labels with --map"
    )


def _check_rendered(functions: Any, text: str, field: str) -> None:
    """A template that knows no tools leaves them out, with no error."""
    for item in functions if isinstance(functions, list) else ():
        function = item.get("function") or item if isinstance(item, Mapping) else None
        if isinstance(function, Mapping) and (name := str(function.get("name", ""))) not in text:
            raise RecordError(
                f"the chat template leaves out {name!r} of {field!r}. Write it into a message's "
                "content with --map, or choose a model whose template has tools"
            )


def _parsed(value: Any) -> Any:
    """Parquet files often hold these lists as JSON."""
    try:
        return json.loads(value) if isinstance(value, str) and value else value
    except ValueError:
        raise RecordError(f"{shown(value)} is text, but --chat needs a list") from None


def _conversation(given: Any, system: Any) -> list[Message]:
    if not isinstance(given, list | tuple) or not all(isinstance(m, Mapping) for m in given):
        raise RecordError(f"--chat needs a list of messages, but it has {shown(given)}")
    messages = []
    for one in given:
        # Parquet gives every message all keys, and templates test whether a key is there.
        message = {key: v for key, v in one.items() if v is not None or key == "content"}
        if "role" not in message and str(message.get("from")) in _SHAREGPT_ROLES:
            message["role"] = _SHAREGPT_ROLES[message.pop("from")]
            message["content"] = message.pop("value", None)
        if "role" not in message or not (
            message.get("content") is not None or "tool_calls" in message
        ):
            raise RecordError(
                f"the message {shown(dict(one))} needs a role and content, or ShareGPT's value and "
                "from, with human, gpt, system or observation"
            )
        messages.append(message)
    if not any(message["role"] == "assistant" for message in messages):
        raise RecordError("no message has the role 'assistant'. Drop the record with --map")
    if isinstance(system, str) and system and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    return messages


def _load(folder: Path) -> Any:
    # Otherwise it imports torch if there is one, and warns if there is none.
    os.environ.update(USE_TORCH="0", TRANSFORMERS_NO_ADVISORY_WARNINGS="1")
    try:
        import jinja2  # noqa: F401
        from transformers import AutoTokenizer  # type: ignore[import-not-found,unused-ignore]
    except ImportError:
        raise MdsfsError(
            "--chat needs the extra mdsfs[chat]: run `pip install transformers jinja2`"
        ) from None
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # The library raises no more specific type.
        raise UsageError(
            f"--chat needs a model's name or folder as --tokenizer: {error!s:.300}"
        ) from None
    if not tokenizer.chat_template:
        raise UsageError("--tokenizer has no chat template: name the model's chat variant")
    if hasattr(model := tokenizer.backend_tokenizer.model, "dropout"):
        model.dropout = None
    return tokenizer
