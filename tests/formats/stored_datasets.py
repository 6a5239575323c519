"""Where the real writers' datasets are stored, and their secrets."""

from pathlib import Path

from tests.formats.releases import samples

STORED = Path(__file__).parent / "releases/stored"
PASSWORD = {"MDSFS_DECRYPTION_PASSWORD": samples.PASSWORD}
RELEASE = STORED / "litdata-0.2.78"
KEY_FILE = RELEASE / "key.json"
