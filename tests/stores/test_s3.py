"""S3's options and refusals, with the codes that its documentation lists."""

import pytest

from mdsfs.errors import ChangedError, DeniedError, MissingError, TryAgainError, UsageError
from mdsfs.options import Options
from mdsfs.stores.model import Precondition
from mdsfs.stores.sources import open_source
from tests.rig.environment import dead_endpoint
from tests.stores.sites import one_store, read

FILE = (200, {"ETag": '"1"', "Last-Modified": "Wed, 01 Jan 2025 00:00:00 GMT"}, b"0123456789")


def refusal(status, code, headers=None):
    body = f"<Error><Code>{code}</Code><Message>the token SECRET</Message></Error>"
    return status, headers or {}, body.encode()


def store_at(server, **options):
    return one_store("s3://bucket/data", endpoint_url=server.url, **options)


@pytest.fixture
def keys_file(tmp_path, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))

    def write(key, profile="default"):
        text = f"[{profile}]\naws_access_key_id={key}\naws_secret_access_key=SECRET\n"
        (tmp_path / "credentials").write_text(text)

    return write


@pytest.mark.parametrize(
    ("status", "code", "kind", "words"),
    [
        (404, "NoSuchKey", MissingError, "s3://bucket/data/file"),
        (404, "NoSuchBucket", DeniedError, "no bucket 'bucket'.*--endpoint-url"),
        (403, "AccessDenied", DeniedError, "--requester-pays.*--no-sign-request"),
        (403, "InvalidAccessKeyId", DeniedError, "--profile"),
        (403, "InvalidObjectState", DeniedError, "restore"),
        (403, "RequestTimeTooSkewed", DeniedError, "clock"),
        (400, "InvalidRegionName", DeniedError, "--region"),
        (400, "ExpiredToken", TryAgainError, "expired"),
        (400, "RequestTimeout", TryAgainError, "RequestTimeout"),
        (412, "PreconditionFailed", ChangedError, "mount again"),
        (500, "InternalError", TryAgainError, "500"),
        (503, "SlowDown", TryAgainError, "SlowDown|503"),
    ],
)
def test_a_refusal_has_its_kind_and_remedy_even_after_a_head(serve, status, code, kind, words):
    store = store_at(serve(lambda request: refusal(status, code)))
    for call in (store.stat, lambda *args: read(store, *args)):
        with pytest.raises(kind, match=words) as caught:
            call("file", Precondition())
        assert "SECRET" not in str(caught.value)


def test_the_options_shape_the_request(serve, keys_file):
    server = serve(lambda request: FILE)
    keys_file("OTHER", profile="other")
    options = {"profile": "other", "region": "eu-west-3", "requester_pays": True}
    named = server.url.replace("127.0.0.1", "localhost")
    read(one_store("s3://bucket/a", endpoint_url=named, force_path_style=True, **options), "b")
    read(store_at(server, no_sign_request=True), "b")
    signed, unsigned = server.requests
    assert signed.path == "/bucket/a/b"
    assert "Credential=OTHER/" in signed.headers["Authorization"]
    assert "/eu-west-3/" in signed.headers["Authorization"]
    assert signed.headers["x-amz-request-payer"] == "requester"
    assert "Authorization" not in unsigned.headers


ARN = "arn:aws:s3:eu-west-3:123456789012:accesspoint"


@pytest.fixture
def proxy(serve, monkeypatch):
    """Every request comes here with its whole URL, so host names need no DNS."""
    server = serve(lambda request: FILE)
    monkeypatch.setenv("http_proxy", server.url)
    return server


@pytest.mark.parametrize(
    ("source", "options", "url"),
    [
        ("s3://box/a", {}, "store.invalid/box/a/b"),
        ("s3://box/a", {"addressing_style": "auto"}, "store.invalid/box/a/b"),
        ("s3://box/a", {"addressing_style": "path"}, "store.invalid/box/a/b"),
        ("s3://box/a", {"addressing_style": "virtual"}, "box.store.invalid/a/b"),
        (f"s3://{ARN}/point/a@b/", {}, "point-123456789012.store.invalid/a%40b/b"),
        (f"s3://{ARN}:point", {}, "point-123456789012.store.invalid/b"),
    ],
)
def test_the_bucket_goes_where_the_addressing_style_says(proxy, source, options, url):
    assert read(one_store(source, endpoint_url="http://store.invalid", **options), "b") == FILE[2]
    assert proxy.requests[0].path == f"http://{url}"
    assert ("/eu-west-3/" in proxy.requests[0].headers["Authorization"]) == ("arn:" in source)


def test_addressing_that_cannot_work_is_explained(serve):
    server = serve(lambda request: refusal(403, "SecondLevelDomainForbidden"))
    with pytest.raises(DeniedError, match="--addressing-style virtual"):
        read(store_at(server), "file")
    with pytest.raises(UsageError, match="contradicts"):
        store_at(server, force_path_style=True, addressing_style="virtual")


@pytest.mark.parametrize(
    ("status", "code", "kind"),
    [
        (400, "IDPCommunicationError", TryAgainError),
        (400, "InvalidIdentityToken", TryAgainError),
        (400, "RequestLimitExceeded", TryAgainError),
        (503, "ServiceUnavailable", TryAgainError),
        (403, "AccessDenied", DeniedError),
        (404, "NoSuchEntity", DeniedError),
    ],
)
def test_a_failure_of_sts_is_told_apart_from_one_of_s3(
    serve, keys_file, tmp_path, monkeypatch, status, code, kind
):
    granted = (
        "<AssumeRoleWithWebIdentityResponse><AssumeRoleWithWebIdentityResult><Credentials>"
        "<AccessKeyId>ROLE</AccessKeyId><SecretAccessKey>SECRET</SecretAccessKey>"
        "<SessionToken>SECRET</SessionToken><Expiration>2100-01-01T00:00:00Z</Expiration>"
        "</Credentials></AssumeRoleWithWebIdentityResult></AssumeRoleWithWebIdentityResponse>"
    )
    failed = b"<ErrorResponse>%b</ErrorResponse>" % refusal(status, code)[2]
    answers = iter([(status, {}, failed), (200, {}, granted.encode())])
    (tmp_path / "token").write_text("a token")
    monkeypatch.setenv("AWS_ENDPOINT_URL_STS", serve(lambda request: next(answers)).url)
    monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", str(tmp_path / "token"))
    monkeypatch.setenv("AWS_ROLE_ARN", "arn:aws:iam::123456789012:role/reader")
    store = store_at(serve(lambda request: FILE))
    with pytest.raises(kind, match=f"STS.*{code}.*trust policy"):
        store.stat("file", Precondition())
    assert read(store, "file") == FILE[2]


def test_a_precondition_is_sent_and_is_checked_where_the_server_ignores_it(serve):
    server = serve(lambda request: FILE)
    store = store_at(server)
    for guard in (Precondition(not_after=10**18), Precondition(not_after=10**18, tag='"2"')):
        with pytest.raises(ChangedError):
            read(store, "file", guard)
    by_time, by_tag = (request.headers for request in server.requests)
    assert by_time["If-Unmodified-Since"] == "Sun, 09 Sep 2001 01:46:40 GMT"
    assert (by_tag["If-Match"], by_tag["If-Unmodified-Since"]) == ('"2"', None)
    assert read(store, "file", span=range(2, 5)) == b"234"


def test_a_bucket_in_another_region_is_followed_there(serve):
    def answer(request):
        if "/ap-south-1/" in request.headers["Authorization"]:
            return FILE
        return refusal(301, "PermanentRedirect", {"x-amz-bucket-region": "ap-south-1"})

    assert read(store_at(serve(answer)), "file") == FILE[2]


@pytest.mark.parametrize("refused", [(400, "ExpiredToken"), (403, "InvalidAccessKeyId")])
def test_new_keys_in_the_file_are_used_once_the_old_are_refused(serve, keys_file, refused):
    valid = "FIRST"

    def answer(request):
        return FILE if f"={valid}/" in request.headers["Authorization"] else refusal(*refused)

    keys_file(valid)
    store = store_at(serve(answer))
    read(store, "file")
    keys_file(valid := "SECOND")
    with pytest.raises(TryAgainError):
        store.stat("file", Precondition())
    assert read(store, "file") == FILE[2]


def test_keys_that_never_worked_are_given_up_on(serve):
    store = store_at(serve(lambda request: refusal(400, "ExpiredToken")))
    for kind in [TryAgainError] * 3 + [DeniedError]:
        with pytest.raises(kind, match="renew"):
            read(store, "file")


def test_wrong_settings_name_the_option(isolated, keys_file):
    with pytest.raises(DeniedError, match=r"no credentials.*--no-sign-request"):
        read(one_store("s3://bucket"), "file")
    with pytest.raises(UsageError, match="--profile"):
        one_store("s3://bucket", profile="absent")
    with pytest.raises(UsageError, match="http://"):
        one_store("s3://bucket", endpoint_url="127.0.0.1:9000")
    with pytest.raises(UsageError, match="--region"):
        read(one_store("s3://bucket", region="eu west", no_sign_request=True), "file")
    with pytest.raises(DeniedError, match="spelling"):
        read(one_store("s3://my bucket", no_sign_request=True), "file")
    with pytest.raises(TryAgainError, match="refused: check --endpoint-url"):
        read(one_store("s3://bucket", no_sign_request=True), "file")


def test_the_endpoint_is_part_of_the_version_but_an_aws_region_is_not(monkeypatch):
    assert one_store("s3://bucket").endpoint == dead_endpoint()
    assert one_store("s3://b", endpoint_url="https://s3.eu-west-1.amazonaws.com/").endpoint == ""
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    assert one_store("s3://bucket", region="eu-west-1").endpoint == ""


def test_a_listing_of_many_pages_is_read_to_its_end(isolated, faulty, tmp_path):
    for number in range(7):
        (tmp_path / str(number)).mkdir()
        (tmp_path / str(number) / "index.json").touch()
    server = faulty(tmp_path)
    server.page_size = 2
    stores = open_source(f"{server.url}/*", Options(endpoint_url=server.endpoint))
    assert [store.url for store in stores] == [f"{server.url}/{number}" for number in range(7)]
    assert len(server.requests) == 4
