"""What checking a store's checksum costs a cold epoch of zstd shards."""

import time
from functools import partial

import boto3
from botocore.config import Config

from mdsfs.options import Options
from mdsfs.stores.checksums import checked
from mdsfs.stores.model import Precondition
from mdsfs.stores.sources import open_source
from scripts.benchmark.sheet import time_ratios
from tests.rig import patches
from tests.rig.s3 import minio_server

UNCHECKED = "limit: no check"
UPLOADS = {
    "CRC32": {"ChecksumAlgorithm": "CRC32"},
    "SHA-256": {"ChecksumAlgorithm": "SHA256"},
    "MD5": {},
}
"""boto3's default; the Hub's; and Azure's, or an ETag. Without TLS, so that the ETag is checked."""


def _checking_seconds(source, endpoint, algorithm):
    """The CPU time of the checks alone. Epochs differ among themselves by more than that."""
    (store,), seconds = open_source(source, Options(endpoint_url=endpoint)), 0.0
    for name in store.listing().files:
        with store.get(name, Precondition()) as download:
            chunks = list(download.chunks)
        assert download.checksum.algorithm == algorithm, download.checksum
        start = time.thread_time()
        list(checked(iter(chunks), download.checksum))
        seconds += time.thread_time() - start
    return seconds


def measure(bench, sheet):
    def epoch(source, endpoint, patch=None):
        with bench.mount(source, endpoint_url=endpoint, patch=patch) as mount:
            return bench.batches(mount)

    with bench.folder() as folder, minio_server(folder) as server:
        only_as_told = Config(request_checksum_calculation="when_required")
        client = boto3.client("s3", endpoint_url=server.endpoint, config=only_as_told)
        contenders, checking = {}, {}
        for name, settings in UPLOADS.items():
            bucket = server.new_bucket()
            for path in bench.data.mds_zstd(8).iterdir():
                client.put_object(Bucket=bucket, Key=path.name, Body=path.read_bytes(), **settings)
            contenders[f"mdsfs, {name}"] = run = partial(epoch, f"s3://{bucket}", server.endpoint)
            contenders.setdefault(UNCHECKED, partial(run, patches.check_no_checksums))
            algorithm = name.lower().replace("-", "")
            checking[name] = _checking_seconds(f"s3://{bucket}", server.endpoint, algorithm)
        runs = bench.alternate(contenders)
    sheet.table("Batch files, cold store, by its checksum", "samples", runs, 1)
    for name in UPLOADS:
        ratios = time_ratios(runs[f"mdsfs, {name}"], runs[UNCHECKED])
        sheet.figure(f"Cold epoch, time with {name} against no check", ratios, "×", "≤", 1.05)
        shares = [1 + checking[name] / (run.cpu + run.daemon_cpu) for run in runs[UNCHECKED]]
        sheet.figure(f"Cold epoch, CPU with {name} against no check", shares, "×", "≤", 1.05)
