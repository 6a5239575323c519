"""Which shards' tables stay in memory."""

from types import SimpleNamespace

from mdsfs.shards.tables import Tables


def table(mebibytes):
    return SimpleNamespace(nbytes=mebibytes << 20, columns={})


def held(tables):
    return [shard for shard in range(10) if tables.peek(shard) is not None]


def test_idle_tables_make_way_and_tables_in_use_do_not():
    tables = Tables()
    for shard in range(10):
        tables.put(shard, table(20))
        if shard < 4:
            tables.get(shard)
    assert held(tables) == [0, 1, 2, 3, 9]


def test_a_dropped_table_gives_its_room_back():
    tables = Tables()
    tables.put(0, table(1))
    for shard in range(1, 10):
        tables.put(shard, table(20))
        if shard % 2:
            tables.get(shard)
        tables.drop(shard)
    assert held(tables) == [0]
