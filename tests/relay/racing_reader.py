"""Reads runs of numbered files until the mount fails, and often jumps to those being filled.

Its arguments are a folder of `values/`, a file with each value's CRC-32, and a seed. It exits 1 on
a wrong byte. It drops each file's pages, so that the fillers never run out of work.
"""

import os
import random
import sys
import zlib
from pathlib import Path

folder, sums, rng = sys.argv[1], Path(sys.argv[2]).read_text().split(), random.Random(sys.argv[3])
run = len(sums) // 4
try:
    while True:
        start = rng.randrange(4) * run
        for step in range(start, start + run):
            number = min(step + rng.choice([0] * 9 + [40, 200]), len(sums) - 1)
            fd = os.open(f"{folder}/{number // 10_000:06d}/{number:010d}.bin", os.O_RDONLY)
            if zlib.crc32(os.read(fd, 1 << 16)) != int(sums[number]):
                sys.exit(f"file {number} is wrong")
            os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
            if number % 7 == 0:  # This leaves a read pending after the file is closed.
                os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_WILLNEED)
            os.close(fd)
except OSError as error:
    print(error)
