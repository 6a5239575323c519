import subprocess
import sys
from urllib.parse import quote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mdsfs.errors import DeniedError, MissingError, TryAgainError, UsageError
from mdsfs.options import Options
from mdsfs.stores.sources import open_file, open_source, reopen_source, upload
from mdsfs.stores.urls import public_name
from tests.rig.environment import dead_endpoint
from tests.stores.sites import one_store, read

SPELLINGS = {
    "s3://b/a b+c%20#é?": [" S3://b/a b+c%20#é?/\n", "s3a://b//a b+c%20#é?/./index.json"],
    "s3://b": ["s3://b/", "s3://b/index.json", "s3://KEY:SE/CR+ET@b/", "s3://b?X-Amz-Signature=S"],
    "s3://b/*/x@y": ["s3://b/*/x@y/index.json", "s3:/b/*/x@y"],
    "https://host/a%20b/%C3%A9%2B%23/100%25": [
        "HTTPS://Host:443/a b/é+#/100%/",
        "https://me:p@ss@host/a%20b/%c3%a9%2b%23/100%25/index.json?sig=a/b@c",
        "https://me:p/s?s@host/a b/é+#/100%",
        "https://token@host/a b/é+#/100%?token",
    ],
    "http://[::1]:8080/a@b": ["http://me:pass@[::1]:8080/a@b/"],
    "az://c@a.dfs.core.windows.net/x": ["abfss://c@a.dfs.core.windows.net/x/?sv=1&sig=S"],
    "gs://b/x": ["gcs://b/x/"],
    "hf://datasets/o/n@refs%2Fpr%2F1/x": ["HF://datasets/o/n@refs%2Fpr%2F1/x/index.json"],
    "hdfs:///x": ["hdfs:///x/"],
    "zip://x::https://host/a.zip": ["ZIP:///x/index.json::https://me:pass@host/a.zip?sig=S"],
    "zip://::/a.zip": ["zip://index.json::file:///a.zip"],
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_url_has_one_spelling_and_it_holds_no_secret(name):
    assert {public_name(typed) for typed in [name, *SPELLINGS[name]]} == {name}


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.sampled_from(["s3", "https"]), st.text("ab/?#%@:+ é", max_size=8))
def test_an_escaped_password_or_a_signature_never_shows(scheme, tail):
    typed = f"{scheme}://me:SECRET{quote(tail, safe='')}@host/data?sig=SECRET{tail}"
    assert public_name(typed) == f"{scheme}://host/data"


def test_a_path_means_the_same_however_it_is_typed(tmp_path, monkeypatch):
    name = "a b+c%20#é?[1]"
    folder = tmp_path / name
    (folder / "inner").mkdir(parents=True)
    (folder / "file").write_text("here")
    (tmp_path / "link").symlink_to(folder / "inner")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    typed = [name, f"./{name}/", f"~/{name}/index.json", f"/{folder}//", "link/..", folder.as_uri()]
    typed += [f"FILE://localhost{quote(str(folder))}/", f"file:{quote(str(folder))}"]
    for source in typed:
        assert public_name(source) == one_store(source).url == str(folder), source
        assert read(one_store(source), "file") == b"here"
    assert [store.url for store in open_source("a*?[1]", Options())] == [str(folder)]


@pytest.mark.parametrize(
    ("source", "remedy"),
    [
        (" ", "give a folder"),
        ("ftp://me:PASSWORD@host/a", "s3://, http://"),
        ("s3://", "s3://BUCKET"),
        ("s3://KEY:PASSWORD@bucket/a", "AWS_ACCESS_KEY_ID"),
        ("s3://bucket-*/a", "not buckets"),
        ("https:///a", "no host"),
        ("zip://a.zip", "zip://FOLDER::"),
        ("gs://me:PASSWORD@bucket", "gs://BUCKET"),
        ("az://container/a", "AZURE_STORAGE_ACCOUNT_NAME"),
        ("hf://owner/name", "hf://datasets/OWNER"),
        ("hdfs://host:port/a", "hdfs://HOST:PORT"),
    ],
)
def test_a_source_that_cannot_work_is_refused_with_a_remedy(source, remedy):
    with pytest.raises(UsageError) as caught:
        open_source(source, Options())
    assert remedy in str(caught.value)
    assert "PASSWORD" not in str(caught.value)


def test_a_star_passes_over_folders_that_lack_the_rest(tmp_path):
    for folder in ("a/train/1", "b/test/1", "c/train/0"):
        (tmp_path / folder).mkdir(parents=True)
    found = open_source(f"{tmp_path}/*/train/*", Options())
    assert [store.url for store in found] == [f"{tmp_path}/a/train/1", f"{tmp_path}/c/train/0"]
    with pytest.raises(MissingError, match="nowhere' does not exist"):
        open_source(f"{tmp_path}/nowhere/*", Options())


def test_a_store_option_must_be_known_to_the_store_that_it_reaches():
    with pytest.raises(UsageError, match=r"no --store-option 'token'.*STORE\.KEY") as caught:
        one_store("https://host/a", store_option={"token": "SECRET"})
    assert "SECRET" not in str(caught.value)
    assert one_store("https://host/a", store_option={"hf.token": "SECRET"}).url == "https://host/a"


def test_an_uploaded_file_reads_back(s3, tmp_path):
    data = bytes(range(256)) * 36_000
    (tmp_path / "made").write_bytes(data)
    options = Options(endpoint_url=s3.endpoint)
    for url in (f"s3://{s3.new_bucket()}/a b/scan", f"{tmp_path}/new/index.json"):
        upload(tmp_path / "made", url, options)
        assert read(*open_file(url, options)) == data
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["index.json"]
    with pytest.raises(DeniedError, match="no bucket 'absent'"):
        upload(tmp_path / "made", "s3://absent/scan", options)
    with pytest.raises(UsageError, match="give a path or an s3"):
        upload(tmp_path / "made", "https://host/scan", options)


def python(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_missing_extra_gives_the_command_that_installs_it():
    said = python("""if True:
        import sys
        sys.modules.update(dict.fromkeys("google azure huggingface_hub pyarrow requests".split()))
        from mdsfs.errors import UsageError
        from mdsfs.options import Options
        from mdsfs.stores.sources import open_source
        for source in "gs://b az://c hf://datasets/o/n hdfs:///a zip://a::https://h/a.zip".split():
            try:
                print(open_source(source, Options())[0].url)
            except UsageError as error:
                print(error)""").splitlines()
    wanted = {
        "gcs": "google-auth",
        "azure": "azure-identity",
        "hf": "huggingface",
        "hdfs": "hdfs-native",
    }
    for line, (extra, package) in zip(said, wanted.items(), strict=False):
        assert f"mdsfs[{extra}]: run {sys.executable} -m pip install '{package}" in line
    assert said[4] == "zip://a::https://h/a.zip"


def test_a_source_imports_only_its_own_store():
    said = python("""if True:
        import sys
        from mdsfs.options import Options
        from mdsfs.stores.sources import open_source
        heavy = {"boto3", "urllib3", "google.auth", "azure", "pyarrow", "mdsfs.stores.web.client"}
        for source in ("/tmp", "s3://bucket"):
            open_source(source, Options())
            print(sorted(heavy & sys.modules.keys()))""")
    assert said.splitlines() == ["[]", "['boto3', 'urllib3']"]


def test_a_reopened_source_imports_nothing_until_its_first_request(faulty, tmp_path):
    (tmp_path / "file").write_text("data")
    server = faulty(tmp_path)
    pinned = one_store(server.url, endpoint_url=server.endpoint).pinned()
    said = python(f"""if True:
        import sys
        from mdsfs.options import Options
        from mdsfs.stores.model import Precondition
        from mdsfs.stores.sources import reopen_source
        options = Options(endpoint_url={server.endpoint!r})
        (store,) = reopen_source({server.url!r}, [{pinned!r}], options)
        print(store.url, store.endpoint, store.local_path("file"), "botocore" in sys.modules)
        print(store.stat("file", Precondition()).size, "botocore" in sys.modules)""")
    assert said.split() == [server.url, server.endpoint, "None", "False", "4", "True"]
    assert len(server.requests) == 1


@pytest.mark.parametrize("source", ["s3://bucket/a", "gs://bucket/a"])
def test_a_reopened_source_retries_a_login_that_a_new_one_gives_up_on(
    isolated, source, tmp_path, monkeypatch
):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "absent.json"))
    options = Options(store_option={"gs.endpoint_url": dead_endpoint()})
    (store,) = open_source(source, options)
    with pytest.raises(DeniedError, match="no credentials"):
        read(store, "file")
    (store,) = reopen_source(source, [store.pinned()], options)
    with pytest.raises(TryAgainError, match="no credentials"):
        read(store, "file")
