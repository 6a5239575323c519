"""Mounts from a real NameNode and DataNode, on a node that has no Hadoop client for pyarrow."""

import signal
import subprocess
from pathlib import Path

from hdfs_native import Client, WriteOptions

from scripts.programs.clusters.node import WORK, run, run_steps, serve, servers, status, wait_for
from tests.rig.corpus import Corpus

URL = "hdfs://127.0.0.1:8020"
HOME = WORK / "hadoop"
POINT = WORK / "corpus"
CORPUS = Corpus(shards=8, per_shard=300)
"""A raw shard has about 1.5 MB, so it spans two blocks."""
SETTINGS = {
    "fs.defaultFS": URL,
    "hadoop.tmp.dir": HOME,
    "dfs.replication": 1,
    "dfs.blocksize": 1 << 20,
    "dfs.heartbeat.interval": 1,
    "dfs.namenode.safemode.extension": 0,
    "dfs.webhdfs.enabled": "false",
}


def java(name: str) -> str:
    (jars,) = Path("/tools/hadoop/lib").glob("*/site-packages/pyspark/jars")
    options = "-Xmx400m -XX:TieredStopAtLevel=1 -Djava.net.preferIPv4Stack=true"
    main = f"org.apache.hadoop.hdfs.server.{name.lower()}.{name}"
    return f"java {options} -cp '{HOME}:{jars}/*' {main}"


def start(name: str) -> None:
    serve(name, java(name))


def stop(name: str) -> None:
    servers[name].kill()
    servers.pop(name).wait()


def mount(source: str = "hdfs://alice@127.0.0.1:8020/data/*", options: str = "") -> None:
    """With an empty cache. The dataset is the corpus twice: raw, and then compressed."""
    run(f"mdsfs unmount {POINT}; mdsfs cache clear", check=False)
    run(f"mdsfs mount '{source}' {POINT} --prefetch-shards 0 {options}")


def path_of(index: int) -> Path:
    return POINT / f"values/input_ids/000000/{index:010d}.bin"


def reads_everything(stride: int = 1) -> None:
    for index in range(0, 2 * len(CORPUS), stride):
        assert path_of(index).read_bytes() == CORPUS.tokens(index % len(CORPUS)).tobytes(), index


def hadoop_starts_and_takes_a_dataset() -> None:
    for folder in ("hdfs", "datanode", "static"):
        (HOME / "webapps" / folder).mkdir(parents=True)
    rows = (f"<property><name>{k}</name><value>{v}</value></property>" for k, v in SETTINGS.items())
    xml = f"<configuration>{''.join(rows)}</configuration>"
    for name in ("core-site.xml", "hdfs-site.xml"):
        (HOME / name).write_text(xml)
    (HOME / "log4j.properties").write_text(
        "log4j.rootLogger=INFO,out\n"
        "log4j.appender.out=org.apache.log4j.ConsoleAppender\n"
        "log4j.appender.out.layout=org.apache.log4j.SimpleLayout\n"
    )
    run(f"{java('NameNode')} -format; mkdir {POINT}")
    start("NameNode")
    start("DataNode")
    wait_for(lambda: "processReport" in (WORK / "NameNode.log").read_text(), "the DataNode")
    client = Client(URL)
    for name, compression in (("a raw", None), ("b zstd", "zstd")):
        for file in CORPUS.write(WORK / name, compression).iterdir():
            path = f"/data/{name}/{file.name}"
            with client.create(path, WriteOptions(permission=0o600)) as copy:
                copy.write(file.read_bytes())
            client.set_owner(path, "alice")


def a_mount_reads_whole_shards_and_ranges() -> None:
    mount()
    reads_everything()
    mount(options="--range-reads")
    reads_everything(stride=13)


def the_cluster_is_found_by_its_host_alone_or_by_its_configuration() -> None:
    service = {
        "dfs.ha.namenodes.main": "down,up",
        "dfs.namenode.rpc-address.main.down": "127.0.0.1:8021",
        "dfs.namenode.rpc-address.main.up": "127.0.0.1:8020",
    }
    options = " ".join(f"--store-option {key}={value}" for key, value in service.items())
    for command in (
        "mdsfs verify 'hdfs://alice@localhost/data/a raw' 'hdfs://alice@localhost/data/b zstd/'",
        f"HADOOP_CONF_DIR={HOME} mdsfs verify 'hdfs:///data/b zstd' --store-option user=alice",
        f"mdsfs verify 'hdfs://alice@main/data/b zstd' {options}",
    ):
        run(command)


def a_wrong_user_or_folder_is_named() -> None:
    for source, cause in (
        ("bob@127.0.0.1/data/a raw", "was refused"),
        ("127.0.0.1/absent", "does not exist"),
        ("127.0.0.1/absent/*", "does not exist"),
        ("/data/a raw", "HADOOP_CONF_DIR"),
    ):
        said = run(f"! mdsfs info 'hdfs://{source}' --cache-dir /tmp/empty 2>&1", timeout=60)
        assert cause in said, said


def waits_out(begin, end, options: str = "") -> None:
    """A reader of a cold shard waits through an outage, and then gets the right bytes."""
    mount(options=options)
    begin()
    reader = subprocess.Popen(["cat", path_of(700)], stdout=subprocess.PIPE)
    wait_for(lambda: status(POINT)["retries"], "a failed request")
    assert reader.poll() is None
    end()
    assert reader.communicate(timeout=300)[0] == CORPUS.tokens(700).tobytes()
    reads_everything(stride=13)


def a_reader_outlives_a_datanode_that_stops_and_comes_back() -> None:
    waits_out(lambda: stop("DataNode"), lambda: start("DataNode"))


def a_reader_outlives_a_namenode_that_stops_and_comes_back() -> None:
    waits_out(lambda: stop("NameNode"), lambda: start("NameNode"))


def a_reader_outlives_a_namenode_that_stands_still() -> None:
    send = servers["NameNode"].send_signal
    waits_out(lambda: send(signal.SIGSTOP), lambda: send(signal.SIGCONT), "--fetch-timeout 45")


def a_damaged_block_gives_an_error_and_no_wrong_byte() -> None:
    mount(options="--range-reads --fetch-timeout 3")  # Reading by ranges checks no hash of ours.
    sample = CORPUS.tokens(5).tobytes()
    (block,) = (file for file in HOME.rglob("blk_*") if sample in file.read_bytes())
    block.write_bytes(block.read_bytes().replace(sample, sample[::-1]))
    assert "Input/output error" in run(f"! cat {path_of(5)} 2>&1", errors="replace")
    run(f"mdsfs unmount {POINT}")


if __name__ == "__main__":
    run_steps(
        [
            hadoop_starts_and_takes_a_dataset,
            a_mount_reads_whole_shards_and_ranges,
            the_cluster_is_found_by_its_host_alone_or_by_its_configuration,
            a_wrong_user_or_folder_is_named,
            a_reader_outlives_a_datanode_that_stops_and_comes_back,
            a_reader_outlives_a_namenode_that_stops_and_comes_back,
            a_reader_outlives_a_namenode_that_stands_still,
            a_damaged_block_gives_an_error_and_no_wrong_byte,
        ]
    )
