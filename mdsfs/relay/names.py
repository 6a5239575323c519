"""The names of a folder's numbered files, which the relay and the daemon both spell and parse."""

from os import fsencode


class FileNames:
    """A name is `prefix`, a number with at least so many digits, and `suffix`."""

    __slots__ = ("_digits", "bucketed", "pattern")

    def __init__(self, prefix: str, digits: int, suffix: str, bucketed: bool) -> None:
        before, after = (fsencode(text).replace(b"%", b"%%") for text in (prefix, suffix))
        self.pattern = before + b"%%0%dd" % digits + after
        """`pattern % number` gives a file's name."""
        self.bucketed = bucketed
        self._digits = slice(len(fsencode(prefix)), -len(fsencode(suffix)) or None)

    def number_of(self, name: bytes) -> int | None:
        """Gives None unless the name is spelt exactly as a listing would spell it."""
        digits = name[self._digits]
        if digits.isdigit() and name == self.pattern % (number := int(digits)):
            return number
        return None
