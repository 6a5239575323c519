"""Puts files into the kernel's caches ahead of readers that go in order.

The kernel sends no opens, so a file whose name and pages it has is read with no request at all.

    streams.py   finds such readers, and decides which files to fill
    fills.py     has them filled, and answers the requests that this takes
    filler.py    the program that fills
"""
