"""The checksums that stores state, for each way of uploading, and values that are none."""

import base64
import hashlib
import random
import zlib

import pytest
from boto3.s3.transfer import TransferConfig

from mdsfs.errors import DamagedError
from mdsfs.stores.checksums import Guesses, checked, stated_checksum
from mdsfs.stores.model import Precondition
from tests.stores.sites import one_store, read

DATA = random.Random(0).randbytes(17 << 20)
DIGITS = b"123456789"
MD5_ETAG = {"etag": f'"{hashlib.md5(DIGITS).hexdigest()}"'}


def encoded(hex_digest):
    return base64.b64encode(bytes.fromhex(hex_digest)).decode()


def passes(data, checksum):
    try:
        return b"".join(checked(iter([data[:5], data[5:]]), checksum)) == data
    except DamagedError:
        return False


@pytest.mark.parametrize("algorithm", ["CRC32", "SHA256"])
@pytest.mark.parametrize("part_mib", [64, 8, 5])
def test_an_upload_is_checked_whole_or_by_its_parts(algorithm, part_mib, minio, tmp_path):
    (tmp_path / "file").write_bytes(DATA)
    bucket, size = minio.new_bucket(), part_mib << 20
    parts = TransferConfig(multipart_threshold=size, multipart_chunksize=size)
    asked = {"ChecksumAlgorithm": algorithm}
    minio.client.upload_file(tmp_path / "file", bucket, "file", asked, Config=parts)
    store = one_store(f"s3://{bucket}", endpoint_url=minio.endpoint)
    with store.get("file", Precondition()) as download:
        assert b"".join(checked(download.chunks, download.checksum)) == DATA
    assert download.checksum.algorithm == algorithm.lower()
    assert not passes(DATA[:-1] + bytes([DATA[-1] ^ 1]), download.checksum)


def test_the_etag_of_an_upload_in_parts_is_checked():
    digests = [hashlib.md5(DATA[n << 23 : n + 1 << 23]).digest() for n in range(3)]
    headers = {"etag": f'"{hashlib.md5(b"".join(digests)).hexdigest()}-3"'}
    checksum = stated_checksum(headers, len(DATA), Guesses(), over_tls=False)
    assert passes(DATA, checksum) and not passes(b"x" + DATA[1:], checksum)


# The CRCs are the published check values of their algorithms.
@pytest.mark.parametrize(
    "headers",
    [
        {"x-amz-checksum-crc32": encoded(f"{zlib.crc32(DIGITS):08x}")},
        {"x-amz-checksum-crc32c": encoded("e3069283")},
        {"x-amz-checksum-crc64nvme": encoded("ae8b14860a799888")},
        {"x-goog-hash": f"md5={encoded('00' * 16)}, crc32c={encoded('e3069283')}"},
        {"content-md5": encoded(hashlib.md5(DIGITS).hexdigest())},
    ],
    ids=lambda headers: next(iter(headers)),
)
def test_a_stated_checksum_is_never_outvoted(headers):
    checksum = stated_checksum(headers, 9, Guesses(), over_tls=True)
    assert passes(DIGITS, checksum)
    assert [passes(b"123456780", checksum) for _ in range(3)] == [False] * 3


@pytest.mark.parametrize(
    ("headers", "over_tls"),
    [
        (MD5_ETAG, True),
        (MD5_ETAG | {"x-amz-server-side-encryption": "aws:kms"}, False),
        ({"etag": '"5f3a-1b2c"', "content-md5": "not base64"}, False),
        ({"content-md5": hashlib.md5(DIGITS).hexdigest()}, False),
        ({"x-amz-checksum-crc32": "AAAAAA==", "x-amz-checksum-type": "COMPOSITE"}, True),
        ({"x-goog-hash": "crc32c=AAAAAA==", "x-goog-stored-content-encoding": "gzip"}, True),
    ],
)
def test_what_does_not_describe_the_bytes_is_not_checked(headers, over_tls):
    assert stated_checksum(headers, 9, Guesses(), over_tls=over_tls) is None


def test_a_server_that_refuses_the_question_is_asked_only_once(serve):
    def answer(request):
        if "x-amz-checksum-mode" in request.headers:
            return 400, {}, b"<Error><Code>InvalidArgument</Code></Error>"
        return 200, MD5_ETAG, DIGITS

    server = serve(answer)
    store = one_store("s3://bucket", endpoint_url=server.url)
    assert [read(store, "file") for _ in range(2)] == [DIGITS] * 2
    assert len(server.requests) == 3
