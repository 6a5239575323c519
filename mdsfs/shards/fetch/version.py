"""The rules on which version of a shard may be served."""

from dataclasses import dataclass

from mdsfs.cache.trailer import Trailer
from mdsfs.shards.versions.restart import ServedVersion, ServedVersions
from mdsfs.stores.model import Precondition


@dataclass(frozen=True, slots=True)
class VersionRules:
    """A mount serves the version that it has served before, and that its scan saw."""

    number: int
    versions: ServedVersions
    not_after: int
    scanned_tag: str | None

    @property
    def served(self) -> ServedVersion | None:
        return self.versions.get(self.number)

    def remember(self, version: ServedVersion) -> None:
        self.versions.put(self.number, version)

    def fits_scan(self, tag: str) -> bool:
        return self.scanned_tag in (None, tag)

    def precondition(self, form: int) -> Precondition:
        served = self.served
        return Precondition(self.not_after, served.tag if served and served.form == form else "")

    def accepts(self, trailer: Trailer) -> bool:
        """Whether a cached file agrees with the scan, and with what this mount has served."""
        served = self.served
        if not self.fits_scan(trailer.tag):
            return False
        if served is not None and served.xxh3:
            return served.xxh3 == trailer.xxh3
        return served is None or served.form != trailer.form or served.tag == trailer.tag
