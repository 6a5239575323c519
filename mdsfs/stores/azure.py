"""A folder in Azure Blob Storage, with or without the Data Lake's hierarchy."""

import os
import re
import threading
import time
from collections.abc import Iterator, Mapping
from datetime import datetime, timedelta, timezone
from urllib.parse import quote, unquote, urlencode
from xml.etree import ElementTree

from azure.core.credentials import AccessToken
from azure.storage.blob import BlobServiceClient, generate_container_sas
from urllib3 import BaseHTTPResponse

from mdsfs.errors import DeniedError, MdsfsError, TryAgainError, UsageError
from mdsfs.options import Options
from mdsfs.stores.base import Listed
from mdsfs.stores.headers import read_file_info, read_time
from mdsfs.stores.model import SECOND, FileInfo
from mdsfs.stores.network import silence_logs, status_error
from mdsfs.stores.settings import is_on, store_settings
from mdsfs.stores.urls import Location, locate_endpoint
from mdsfs.stores.web.store import WebStore

silence_logs("azure", "msal")

# The names that adlfs and the Azure CLI use, after AZURE_STORAGE_.
_VARIABLES = {
    "account_name": ("ACCOUNT_NAME", "ACCOUNT"),
    "account_key": ("ACCOUNT_KEY", "KEY"),
    "anon": ("ANON",),
    "connection_string": ("CONNECTION_STRING",),
    "sas_token": ("SAS_TOKEN",),
}
_API_VERSION = "2021-12-02"
_LOGIN_HINT = (
    "set AZURE_STORAGE_CONNECTION_STRING, AZURE_STORAGE_ACCOUNT_KEY or AZURE_STORAGE_SAS_TOKEN, "
    "or run `az login`, or give --store-option anon=true if the container is public"
)
_REMEDIES = {
    "AuthorizationPermissionMismatch": (
        "give this identity the role Storage Blob Data Reader, which Owner and Contributor do not "
        "include; a signature needs the permission r, and l for a *"
    ),
    "AuthorizationFailure": "check that the account's firewall lets this machine in",
}


class AzureStore(WebStore):
    def __init__(self, location: Location, options: Options) -> None:
        if location.login or not location.host:
            raise UsageError(f"{location.url!r}: write az://CONTAINER/FOLDER, without a password")
        super().__init__(location, options)
        self._account = _Account(location, store_settings(options, "az", list(_VARIABLES)))
        self.endpoint = self._account.url
        self._container_url = f"{self.endpoint}/{quote(self._account.container)}"

    def _list(self, prefix: str) -> Iterator[Listed]:
        query = {"restype": "container", "comp": "list", "prefix": prefix, "delimiter": "/"}
        while True:
            url = f"{self._container_url}?{urlencode(query, quote_via=quote)}"
            text, headers = self._read_page(url, self.location)
            try:
                page = ElementTree.fromstring(text)
            except ElementTree.ParseError:
                raise TryAgainError(f"{self.url!r}: the listing is not Azure's") from None
            now = read_file_info(headers).now
            for entry in page.iterfind("Blobs/*"):
                if (name := entry.find("Name")) is not None:
                    key = name.text or ""
                    path = unquote(key) if name.get("Encoded") == "true" else key
                    yield path, _listed_info(entry, now) if entry.tag == "Blob" else None
            query["marker"] = page.findtext("NextMarker") or ""
            if not query["marker"]:
                return

    def _file_url(self, file: Location) -> str:
        return f"{self._container_url}/{quote(os.fsencode(file.path))}"

    def _sign(self, url: str, file: Location) -> tuple[str, Mapping[str, str]]:
        signature, secrets = self._client.credentials(self._account.sign, file.url, _LOGIN_HINT)
        if signature:
            url += ("&" if "?" in url else "?") + signature
        return url, {**secrets, "x-ms-version": _API_VERSION}

    def _error_for(self, response: BaseHTTPResponse, file: Location) -> MdsfsError:
        code = re.sub(r"\W", "", response.headers.get("x-ms-error-code", ""))
        if code == "ContainerNotFound":
            return DeniedError(
                f"there is no container {self._account.container!r} at {self.endpoint}: "
                "check its name, and the account's, as in az://CONTAINER@ACCOUNT/FOLDER"
            )
        if code in _REMEDIES:
            return DeniedError(f"{file.url!r} was refused ({code}): {_REMEDIES[code]}")
        if code == "BlobArchived":
            return DeniedError(f"{file.url!r} is archived: move it to another tier first")
        if response.status == 401 and self._client.has_succeeded and self._account.forget_token():
            return TryAgainError(f"{file.url!r}: the credentials have expired, so renew them")
        return status_error(response.status, file.url, _LOGIN_HINT)


def _listed_info(blob: ElementTree.Element, now: int) -> FileInfo | None:
    """A listing gives the ETag without its quotes, and an encoded blob's size as it is stored."""
    tag, size, modified, encoding = (
        blob.findtext(f"Properties/{key}") or ""
        for key in ("Etag", "Content-Length", "Last-Modified", "Content-Encoding")
    )
    if encoding or not (tag and size.isdecimal()):
        return None
    return FileInfo('"' + tag.strip('"') + '"', int(size), read_time(modified), now, SECOND)


class _Account:
    """The account's URL and credentials: from the source, --store-option or the environment."""

    def __init__(self, location: Location, given: dict[str, str]) -> None:
        self.container, _, host = location.host.partition("@")
        settings = _from_environment(
            given | {"sas_token": location.query} if location.query else given
        )
        named = host.partition(".")[0] or given.get("account_name", "")
        settings = _from_streaming(settings, named) | settings
        self._name = named or settings.get("account_name", "")
        self._key = settings.get("account_key", "")
        self._signature = settings.get("sas_token", "").lstrip("?")
        self._anonymous = is_on(settings, "anon")
        self._token: AccessToken | None = None
        self._lock = threading.Lock()
        host = host.replace(".dfs.", ".blob.", 1) if "." in host else ""
        url = f"https://{host or f'{self._name}.blob.core.windows.net'}"
        if "connection_string" in settings:
            try:
                service = BlobServiceClient.from_connection_string(settings["connection_string"])
            except ValueError:
                raise UsageError(
                    "the Azure connection string is malformed: copy it again"
                ) from None
            if named in ("", service.account_name):
                url, _, signature = service.url.partition("?")
                self._name = service.account_name or self._name
                if not (self._key or self._signature):
                    self._key = getattr(service.credential, "account_key", "")
                    self._signature = signature
        if url.startswith("https://."):
            raise UsageError(
                f"{location.url!r} names no account: set AZURE_STORAGE_ACCOUNT_NAME, "
                "or write abfs://CONTAINER@ACCOUNT.dfs.core.windows.net/FOLDER"
            )
        self.url = locate_endpoint(url)

    def sign(self) -> tuple[str, dict[str, str]]:
        """Returns the query and the headers that authorise a request."""
        if self._signature or self._anonymous:
            return self._signature, {}
        if self._key:
            # The same clock skew that Azure allows for a request signed with the key itself.
            now, skew = datetime.now(timezone.utc), timedelta(minutes=15)
            return generate_container_sas(
                self._name,
                self.container,
                self._key,
                permission="rl",
                start=now - skew,
                expiry=now + skew,
            ), {}
        with self._lock:
            token = self._token
            # We keep the token, since the `az login` credential runs `az` at every call.
            if token is None or token.expires_on < time.time() + 120:
                from azure.identity import DefaultAzureCredential

                with DefaultAzureCredential(retry_total=0) as credential:
                    token = self._token = credential.get_token("https://storage.azure.com/.default")
            return "", {"Authorization": f"Bearer {token.token}"}

    def forget_token(self) -> bool:
        self._token = None
        return not (self._signature or self._anonymous or self._key)


def _from_environment(given: dict[str, str]) -> dict[str, str]:
    """Adds the environment's settings. A given credential of any kind replaces the ones there."""
    found = {
        key: value
        for key, names in _VARIABLES.items()
        for name in reversed(names)
        if (value := os.environ.get(f"AZURE_STORAGE_{name}"))
    }
    if "connection_string" in given:
        return given
    if given.keys() & {"account_key", "sas_token", "anon"}:
        found = {key: found[key] for key in found.keys() & {"account_name", "connection_string"}}
    return found | given


def _from_streaming(settings: dict[str, str], account: str) -> dict[str, str]:
    """mosaicml-streaming's variables, where they add to the other settings and contradict none."""
    name = os.environ.get("AZURE_ACCOUNT_NAME", "")
    account = account or settings.get("account_name", name)
    if "connection_string" in settings or name not in ("", account):
        return {}
    if settings.keys() & {"account_key", "sas_token", "anon"}:
        return {"account_name": account}
    return {"account_name": account, "account_key": os.getenv("AZURE_ACCOUNT_ACCESS_KEY", "")}
