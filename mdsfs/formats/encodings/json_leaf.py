"""LitData's `json` leaf: lists and mappings in a binary form of its own, served as JSON."""

from mdsfs.errors import MalformedError
from mdsfs.formats.decoders import decode_json_leaf, is_json_text
from mdsfs.formats.encodings.plain import Json, Rendered, dump_json

_JSON = Json("json")


class JsonLeaf(Rendered):
    def __init__(self) -> None:
        super().__init__("json", "json")

    def render(self, stored: bytes) -> bytes:
        try:
            return stored if is_json_text(stored) else dump_json(decode_json_leaf(stored))
        except (ValueError, RecursionError) as error:
            raise MalformedError(str(error)) from None

    def to_json(self, stored: bytes) -> bytes:
        return _JSON.to_json(self.render(stored))
