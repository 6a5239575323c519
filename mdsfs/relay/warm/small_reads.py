"""Copies a few bytes of a piece map in the relay's loop, if that needs no wait for the disk."""

from mdsfs.quick_reads import QuickReads
from mdsfs.relay.protocol import LARGE, LITERAL
from mdsfs.relay.warm.piece_map import LentShard, PieceMap

_FEW_PIECES = 32


class SmallReads:
    def __init__(self) -> None:
        self._buffer = memoryview(bytearray(LARGE))
        self._quick = QuickReads()

    def of_map(self, piece_map: PieceMap, start: int, stop: int) -> bytes | None:
        pieces, parts = piece_map.pieces(start, stop), []
        if len(pieces) > _FEW_PIECES:
            return None
        for source, at, size in pieces:
            if source < 0:
                parts.append(
                    bytes(piece_map.literal[at : at + size] if source == LITERAL else size)
                )
            elif (part := self.of_shard(piece_map.shards[source], at, size)) is not None:
                parts.append(bytes(part))
            else:
                return None
        return b"".join(parts)

    def of_shard(self, shard: LentShard, offset: int, size: int) -> memoryview | None:
        """The bytes are checked, and last until the next call."""
        into = self._buffer[:size]
        return into if self._quick.fill(into, shard, offset) and shard.is_intact() else None
