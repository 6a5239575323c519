"""One declaration gives each option three spellings, which agree and rank as the manual says."""

import dataclasses
from pathlib import Path

import pytest

from mdsfs.cli.settings import (
    Setting,
    from_environment,
    from_lists,
    misspelt_variables,
    resolve,
    shell_syntax,
)
from mdsfs.errors import UsageError
from mdsfs.options import DECLARED, Options
from tests.rig.mds import write_mds


def listed(text):
    return resolve(from_lists([text]))


@pytest.mark.parametrize("text", ["50G", "50GiB", "50gb", " 50 GB ", "51200m", "53687091200"])
def test_a_size_is_binary_however_it_is_typed(text):
    assert listed(f"cache_size={text}").cache_size == 50 * 2**30


@pytest.mark.parametrize(
    ("text", "name", "value"),
    [
        ("cache_size=1.5T", "cache_size", 3 * 2**39),
        ("Cache-Size=1k", "cache_size", 1024),
        ("offline", "offline", True),
        ("offline=No", "offline", False),
        ("fetch_timeout=2.5s", "fetch_timeout", 2.5),
        ("file_mode=0440", "file_mode", 0o440),
        ("uid=root", "uid", 0),
        ("gid=12", "gid", 12),
        ("log_level=WARN", "log_level", "warning"),
        ("metrics_addr=[::1]:9400", "metrics_addr", ("::1", 9400)),
        (
            "column_dtype=a=b=INT64,column_dtype=c=uint8",
            "column_dtype",
            {"a=b": "int64", "c": "uint8"},
        ),
        ('store_option="key=a,b==",ro', "store_option", {"key": "a,b=="}),
        ("expect_fingerprint=AB12", "expect_fingerprint", "ab12"),
    ],
)
def test_values_are_read_as_people_type_them(text, name, value):
    assert getattr(listed(text), name) == value


def test_paths_are_made_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = listed("cache_dir=~/cache/,trace=t.json")
    assert (options.cache_dir, options.trace) == (Path.home() / "cache", tmp_path / "t.json")


@pytest.mark.parametrize(
    "text",
    [
        "cache_size=-1G",
        "cache_size=50%",
        "cache_size",
        "max_downloads=0",
        "prefetch_shards=1.5",
        "fetch_timeout=nan",
        "fetch_timeout=0",
        "file_mode=888",
        "uid=no-such-user",
        "offline=perhaps",
        "log_level=loud",
        "metrics_addr=9400",
        "metrics_addr=host:99999",
        "column_dtype=tokens",
    ],
)
def test_a_bad_value_names_its_option(text):
    with pytest.raises(UsageError, match=f"^-o {text.partition('=')[0]} (takes|needs)"):
        listed(text)


def test_a_bad_secret_is_not_repeated():
    with pytest.raises(UsageError) as failure:
        resolve([Setting("store_option", "hunter2", "--store-option")])
    assert "hunter2" not in str(failure.value)


def test_generic_mount_options_change_nothing():
    generic = (
        "rw,ro,defaults,dev,suid,nosuid,noatime,_netdev,nofail,noauto,x-systemd.automount,user"
    )
    assert listed(generic) == Options()


def test_an_unknown_option_names_the_nearest_unless_sloppy():
    with pytest.raises(UsageError, match=r"'alow_others'.*allow_other"):
        listed("alow_others")
    assert from_lists(["alow_others"], sloppy=True) == []


def test_each_spelling_outranks_the_one_before():
    environ = {"S3_ENDPOINT_URL": "http://mds"}
    assert resolve(from_environment(environ)).endpoint_url == "http://mds"
    environ["MDSFS_ENDPOINT_URL"] = "http://variable"
    assert resolve(from_environment(environ)).endpoint_url == "http://variable"
    settings = [*from_environment(environ), *from_lists(["endpoint_url=http://listed"])]
    assert resolve(settings).endpoint_url == "http://listed"


def test_an_outranked_or_empty_variable_does_no_harm():
    environ = {
        "MDSFS_CACHE_SIZE": "huge",
        "MDSFS_REGION": " ",
        "MDSFS_COLUMN_DTYPE": "a=int8,b=int8",
    }
    settings = [*from_environment(environ), *from_lists(["cache_size=1,column_dtype=b=int16"])]
    assert resolve(settings) == Options(cache_size=1, column_dtype={"a": "int8", "b": "int16"})


def test_a_misspelt_variable_is_refused(mdsfs):
    refused = mdsfs("cache", "list", env={"MDSFS_FILEMODE": "440"}, check=False)
    assert refused.returncode == 2 and "write MDSFS_FILE_MODE" in refused.stderr
    environ = {"MDSFS_CACHESIZE": "1", "MDSFS_SOURCE": "a", "MDSFS_MY_OWN_THING": "1"}
    assert misspelt_variables(environ) == {"MDSFS_CACHESIZE": "MDSFS_CACHE_SIZE"}


@pytest.mark.parametrize(
    ("variable", "text", "cause"),
    [
        ("MDSFS_CACHE_DIR", "/scratch/$USER/secret", "$VARIABLE"),
        ("MDSFS_SOURCE", "s3://${BUCKET}/secret", "$VARIABLE"),
        ("MDSFS_MOUNTPOINT", "/mnt/secret # the corpus", "comment"),
        ("AWS_SECRET_ACCESS_KEY", "secret\t#old", "comment"),
        ("MDSFS_SOURCE", "az://$web/run#2/secret", None),
        ("MDSFS_DECRYPTION_PASSWORD", "$ECRET #1", None),
        ("PS1", "$USER # ", None),
    ],
)
def test_what_only_a_shell_would_handle_is_named_but_not_quoted(variable, text, cause):
    warnings = shell_syntax({variable: text}, [])
    assert [variable in w and cause in w and "secret" not in w for w in warnings] == [True] * bool(
        cause
    )


def test_a_mount_warns_of_shell_syntax_and_of_a_missing_lists_folder(mount, tmp_path):
    source = write_mds(tmp_path / "data", {"n": "int"}, [{"n": 1}])
    mounted = mount(source, env={"MDSFS_LISTS_DIR": f"{tmp_path}/$USER # mine"})
    for words in ("MDSFS_LISTS_DIR is used as it is", "$VARIABLE", "comment", "is not a folder"):
        assert words in mounted.log


def test_the_help_gives_the_true_defaults():
    for name, default in dataclasses.asdict(Options()).items():
        if type(default) in (int, float):
            shown = f"{default:o}" if name.endswith("_mode") else f"{default:g}"
            assert f"Default: {shown}." in DECLARED[name].help
