"""`mdsfs convert`, the only part of mdsfs that writes datasets. A mount imports none of it."""
