"""Holds the boto3 client, renews its credentials, and translates its errors into ours."""

import os
import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import boto3
from botocore import exceptions
from botocore.credentials import Credentials

from mdsfs.errors import DamagedError, DeniedError, MdsfsError, TryAgainError, UsageError
from mdsfs.options import Options
from mdsfs.stores.checksums import Checksum, Guesses, checked, stated_checksum
from mdsfs.stores.model import QuickGet
from mdsfs.stores.network import (
    connection_error,
    shared,
    silence_logs,
    stall_seconds,
    status_error,
)
from mdsfs.stores.rate_limits import RateLimits
from mdsfs.stores.s3.configuration import client_config, core_session, find_endpoint
from mdsfs.stores.s3.small_files import SmallFiles
from mdsfs.stores.urls import Location

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

silence_logs("boto3", "botocore", "s3transfer", "urllib3")

_EXPIRED = {"ExpiredToken", "ExpiredTokenException", "TokenRefreshRequired", "RequestExpired"}
_BAD_KEYS = {"InvalidAccessKeyId", "InvalidToken", "InvalidTokenId", "SignatureDoesNotMatch"}
_TEMPORARY = {
    "ConditionalRequestConflict",
    "OperationAborted",
    "PriorRequestNotComplete",
    "RequestLimitExceeded",
    "RequestThrottled",
    "RequestTimeout",
    "RequestTimeoutException",
    "SlowDown",
    "Throttling",
    "ThrottlingException",
    "TooManyRequestsException",
}
# STS answers so when it cannot reach the identity provider, or fetch its keys.
_TEMPORARY_IN_STS = {"IDPCommunicationError", "InvalidIdentityToken"}
_WRONG_REGION = {
    "AuthorizationHeaderMalformed",
    "IllegalLocationConstraintException",
    "InvalidRegion",
    "InvalidRegionName",
    "PermanentRedirect",
}
_REMEDIES = {
    "InvalidObjectState": "it is archived, so restore it first",
    "PathStyleDomainForbidden": "add --addressing-style virtual",
    "SecondLevelDomainForbidden": "add --addressing-style virtual",
    "RequestTimeTooSkewed": "set this machine's clock",
}
_PERMISSIONS = {
    **dict.fromkeys(["PutObject", "CreateMultipartUpload", "UploadPart"], "s3:PutObject"),
    "DeleteObject": "s3:DeleteObject",
}
_ENDPOINT_HINT = "for a store other than AWS, such as R2 or MinIO, give --endpoint-url"
# Keys that were stale from the start are unlikely to be renewed while a person waits for a mount.
_RENEWALS_AT_START = 3


class AmbiguousHeadError(DeniedError):
    """A HEAD request failed, with a status that has several causes."""


class PastTheEndError(DeniedError):
    """The span starts after the file's last byte."""


@dataclass(frozen=True, slots=True)
class Keys:
    """Keys to use in place of those that boto3 would find."""

    access_key: str
    secret_key: str = field(repr=False)
    origin: str
    """Where they came from, for messages."""


def session_for(options: Options) -> "Session":
    """A client costs megabytes and tens of milliseconds, so a command's sources share one."""
    return shared(options, "s3", lambda: Session(replace(options)))


class Session:
    def __init__(self, options: Options, keys: Keys | None = None) -> None:
        self._options = options
        self._keys = keys
        self._config = client_config(options)
        paying = os.environ.get("MOSAICML_STREAMING_AWS_REQUESTER_PAYS", "")
        self._paying_buckets = {bucket.strip() for bucket in paying.split(",")}
        self._lock = threading.Lock()
        self._client: S3Client | None = None
        self._credentials: Credentials | None = None
        self.buckets_reached: set[str] = set()
        self.asks_for_checksums = True
        self._guesses = Guesses()
        self._renewals = 0
        self._limits = RateLimits()
        self._endpoint_url = find_endpoint(options)
        self._over_tls = not (self._endpoint_url or "").startswith("http:")
        # All of AWS's regional endpoints lead to the same buckets, so they count as one.
        is_aws = re.search(r"\.amazonaws\.com$", self._endpoint_url or ".amazonaws.com")
        self.endpoint = "" if is_aws else self._endpoint_url or ""
        self._small_files: SmallFiles | None = None
        self._sent = threading.local()

    def quick_get(self, folder: Location) -> QuickGet | None:
        """It gives nothing until boto3 has made a request, and `fetched` has been called."""
        try:
            self._connect()
            keys = self._credentials.get_frozen_credentials() if self._credentials else None
        except Exception:  # boto3 meets the same failure, and reports it.
            return None
        if (small_files := self._small_files) is None:
            return None

        async def get(name: str, tag: str) -> bytes | None:
            file = folder.below(name)
            self._limits.check(file.host, file.url)
            # It shows no checksum but the ETag. Without that or TLS, nothing would guard the bytes.
            checksum = None if self._over_tls else self.checksum({"etag": tag}, None)
            if checksum or self._over_tls:
                with suppress(DamagedError):
                    if (content := await small_files.get(file, tag, keys)) is not None:
                        return b"".join(checked(iter([content]), checksum))
            return None

        return get

    def fetched(self, file: Location) -> None:
        if self._small_files and (request := getattr(self._sent, "request", None)):
            self._small_files.learn(file, request)

    def payer(self, file: Location) -> dict[str, Any]:
        """The argument by which a request agrees to pay, if the user has agreed."""
        pays = self._options.requester_pays or file.host in self._paying_buckets
        return {"RequestPayer": "requester"} if pays else {}

    def checksum(self, headers: Mapping[str, str], size: int | None) -> Checksum | None:
        return stated_checksum(headers, size, self._guesses, over_tls=self._over_tls)

    @contextmanager
    def request(self, file: Location) -> Iterator["S3Client"]:
        self._limits.check(file.host, file.url)
        client = None
        try:
            client = self._connect()
            yield client
        except exceptions.ClientError as error:
            raise self._error_for(error, file, client) from None
        except MdsfsError:
            raise
        except Exception as error:
            # Credential providers and the XML parser raise types outside botocore's own family.
            raise self._other_error(error, file, client) from None
        self.buckets_reached.add(file.host)

    def _connect(self) -> "S3Client":
        """Makes the client at the first request, as finding credentials may need the network."""
        with self._lock:
            if self._client is None:
                core = core_session(self._options)
                if self._keys:
                    core.set_credentials(self._keys.access_key, self._keys.secret_key)
                self._client = boto3.Session(botocore_session=core).client(
                    "s3",
                    endpoint_url=self._endpoint_url,
                    region_name=self._options.region,
                    config=self._config,
                )
                if not self._options.no_sign_request:
                    self._credentials = core.get_credentials()
                if self._options.files:
                    for call in "GetObject", "ListObjectsV2":
                        self._client.meta.events.register(f"before-send.s3.{call}", self._note_sent)
                    bundle = core.get_config_variable("ca_bundle") or os.getenv(
                        "REQUESTS_CA_BUNDLE"
                    )
                    self._small_files = SmallFiles(stall_seconds(self._options), bundle)
            return self._client

    def _note_sent(self, request: Any, **_: Any) -> None:
        self._sent.request = request

    def _drop_client(self, client: "S3Client | None") -> None:
        """boto3 reads a credentials file only once, so new keys need a new client."""
        with self._lock:
            if self._client is client:
                self._client = None
                self._renewals += 1
        if client is not None:
            # Its idle sockets would wait for the garbage collector. Downloads under way go on.
            client.close()

    def _error_for(
        self, error: exceptions.ClientError, file: Location, client: "S3Client | None"
    ) -> MdsfsError:
        metadata = error.response.get("ResponseMetadata")
        status = metadata.get("HTTPStatusCode", 500) if metadata else 500
        headers = metadata.get("HTTPHeaders", {}) if metadata else {}
        self._limits.note(file.host, file.url, status, headers)
        # The server's own message may quote the key or the token, so only its code is shown.
        code = re.sub(r"\W", "", error.response.get("Error", {}).get("Code") or "")[:50]
        refused = f"{file.url!r} was refused ({code or status})"
        if error.operation_name.startswith("AssumeRole") and code not in _EXPIRED:
            # botocore remembers some of these failures for a while. A new client asks again.
            self._drop_client(client)
            return _sts_error(code, status, file)
        if error.operation_name == "HeadObject" and (
            status in (301, 400, 401, 403, 405)
            or (status == 404 and file.host not in self.buckets_reached)
        ):
            return AmbiguousHeadError(refused)
        if status == 416:
            return PastTheEndError(refused)
        if self._keys and (status in (401, 403) or code == "NoSuchBucket"):
            return DeniedError(f"{refused}: check the bucket's name, {self._keys.origin}")
        if code == "NoSuchBucket":
            where = f"at {self.endpoint}" if self.endpoint else "in AWS"
            hint = "check --endpoint-url too" if self.endpoint else _ENDPOINT_HINT
            return DeniedError(f"there is no bucket {file.host!r} {where}: check its name; {hint}")
        if code in _EXPIRED:
            self._drop_client(client)
            may_recover = self.buckets_reached or self._renewals <= _RENEWALS_AT_START
            kind = TryAgainError if may_recover else DeniedError
            return kind(f"{refused}: the credentials have expired, so renew them")
        if code in _BAD_KEYS and not self._options.no_sign_request:
            hint = "" if self.endpoint else f"; {_ENDPOINT_HINT}"
            kind = TryAgainError if self._keys_were_replaced(client) else DeniedError
            return kind(f"{refused}: check the credentials, or choose others with --profile{hint}")
        if code in _TEMPORARY:
            return TryAgainError(f"{file.url!r}: the server answered {code}")
        if code in _WRONG_REGION or status in (301, 307):
            region = re.sub(r"[^\w-]", "", headers.get("x-amz-bucket-region", ""))
            return DeniedError(
                f"{refused}: give the bucket's region, as --region {region or 'NAME'}"
            )
        if code == "AccessDenied" and (permission := _PERMISSIONS.get(error.operation_name)):
            return DeniedError(f"{refused}: these credentials need the permission {permission}")
        if status in (400, 401, 403):
            remedy = _REMEDIES.get(code) or self._access_remedy(status, file)
            return DeniedError(f"{refused}: {remedy}")
        return status_error(status, file.url, "check that --endpoint-url is an S3 server")

    def _keys_were_replaced(self, client: "S3Client | None") -> bool:
        if self._client is client:
            try:
                fresh = core_session(self._options).get_credentials()
                if _frozen(fresh) == _frozen(self._credentials):
                    return False
            except Exception:  # The next request meets the same failure, and reports it.
                pass
            self._drop_client(client)
        return True

    def _access_remedy(self, status: int, file: Location) -> str:
        if status == 400:
            return "check --endpoint-url, --region and --addressing-style"
        if self._options.no_sign_request:
            return "if it exists it is not public, so drop --no-sign-request and give credentials"
        pays = "" if self.payer(file) else ", --requester-pays if the bucket charges its readers"
        return (
            "it is absent, or these credentials may not read it; "
            f"try --profile{pays}, or --no-sign-request if it is public"
        )

    def _other_error(
        self, error: Exception, file: Location, client: "S3Client | None"
    ) -> MdsfsError:
        if isinstance(error, exceptions.ParamValidationError | UnicodeError):
            return DeniedError(f"{file.url!r} is not a valid bucket and key: check its spelling")
        if isinstance(error, exceptions.InvalidRegionError):
            return UsageError("--region is not a region's name, such as us-east-1")
        if isinstance(error, exceptions.MissingDependencyException):
            return DeniedError(f"{file.url!r} needs AWS's C runtime: pip install 'boto3[crt]'")
        if isinstance(error, exceptions.ConnectionError | exceptions.HTTPClientError):
            if self.buckets_reached:
                return connection_error(error, file.url)
            hint = (
                f"check --endpoint-url {self.endpoint}; "
                "if its buckets have no host names, add --addressing-style path"
            )
            return connection_error(error, file.url, hint if self.endpoint else _ENDPOINT_HINT)
        # A provider that worked before, such as the instance's role, may be down for a moment.
        self._drop_client(client)
        kind = TryAgainError if self.buckets_reached else DeniedError
        if isinstance(error, exceptions.NoCredentialsError | exceptions.PartialCredentialsError):
            return kind(
                f"no credentials for {file.url!r}: set AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY, or use --profile, or --no-sign-request if it is public"
            )
        return kind(
            f"cannot ask S3 for {file.url!r} ({type(error).__name__}): "
            "check the AWS configuration, and log in again if the profile uses SSO"
        )


def _sts_error(code: str, status: int, file: Location) -> MdsfsError:
    """The failure is in getting credentials, so it says nothing about the file or the bucket."""
    is_temporary = code in _TEMPORARY | _TEMPORARY_IN_STS or status in (408, 429) or status >= 500
    return (TryAgainError if is_temporary else DeniedError)(
        f"STS gave no credentials for {file.url!r} ({code or status}): "
        "check the role's ARN, its trust policy and the identity provider"
    )


def _frozen(credentials: Credentials | None) -> object:
    return credentials and credentials.get_frozen_credentials()
