"""Which downloads may be split into ranges, and servers that get a range wrong."""

import time
import zipfile
import zlib
from email.utils import formatdate

import pytest

from mdsfs.errors import BadRangeError, ChangedError
from mdsfs.stores.model import Precondition
from tests.stores.sites import one_store, read

DATA = bytes(range(250)) * 4
TAG = {"ETag": '"1"'}
OFFER = {"Accept-Ranges": "bytes"}
OLD = {"Last-Modified": "Wed, 01 Jan 2025 00:00:00 GMT"}


@pytest.fixture(params=["http", "s3"])
def store_with(request, serve):
    def start(answer):
        url = serve(answer).url
        return one_store(url if request.param == "http" else "s3://bucket", endpoint_url=url)

    return start


def is_ranged(store, span=None):
    with store.get("file", Precondition(), span) as download:
        return download.ranged


@pytest.mark.parametrize(
    ("headers", "ranged"),
    [
        (OFFER | TAG, True),
        (OFFER | OLD, True),
        (TAG, False),
        (OFFER, False),
        (OFFER | {"ETag": 'W/"1"'}, False),
        (OFFER | {"Last-Modified": formatdate(time.time() + 3600, usegmt=True)}, False),
        (OFFER | TAG | {"Content-Length": None}, False),
    ],
)
def test_a_file_is_split_only_if_its_ranges_can_be_tied_to_one_version(serve, headers, ranged):
    assert is_ranged(one_store(serve(lambda request: (200, headers, DATA)).url)) == ranged


def test_a_server_that_ignores_a_range_gives_the_right_bytes_and_is_not_split(store_with):
    store = store_with(lambda request: (200, OFFER | TAG, DATA))
    assert read(store, "file", span=range(300, 400)) == DATA[300:400]
    assert not is_ranged(store, range(300, 400))


@pytest.mark.parametrize(
    ("status", "content_range", "body"),
    [
        (206, "bytes 0-99/1000", DATA[:100]),
        (206, "bytes 300-349/1000", DATA[300:350]),
        (206, "bytes 300-999/1000", DATA[300:]),
        (206, "bytes 300-399/1000", DATA[300:350]),
        (206, "bytes 300-399/1000", DATA),
        (206, None, DATA[300:400]),
        (200, None, DATA[300:400]),
        (416, "bytes */1000", b""),
    ],
    ids=["other", "fewer", "more", "short", "whole", "unlabelled", "labelled whole", "refused"],
)
def test_a_wrong_range_is_an_error_and_gives_no_wrong_byte(store_with, status, content_range, body):
    def answer(request):
        if "Range" in request.headers:
            return status, TAG | {"Content-Range": content_range}, body
        return 200, TAG, DATA

    store, given = store_with(answer), bytearray()
    with (
        pytest.raises(BadRangeError),
        store.get("file", Precondition(tag='"1"'), range(300, 400)) as download,
    ):
        for chunk in download.chunks:
            given += chunk
    assert DATA[300:400].startswith(given)


@pytest.mark.parametrize("tag", ['"2"', None])
def test_a_range_of_another_version_is_caught_where_if_match_is_ignored(store_with, tag):
    headers = {"ETag": tag, "Content-Range": "bytes 300-399/1000"}
    store = store_with(lambda request: (206, headers, DATA[300:400]))
    with pytest.raises(ChangedError):
        read(store, "file", Precondition(tag='"1"'), range(300, 400))


def test_a_stored_zip_member_gives_its_checksum_to_those_who_split_it(tmp_path):
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.writestr("file", DATA)
    with one_store(f"zip://::{tmp_path}/all.zip").get("file", Precondition()) as download:
        assert download.ranged and download.checksum.digest.hex() == f"{zlib.crc32(DATA):08x}"
