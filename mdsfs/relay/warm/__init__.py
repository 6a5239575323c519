"""Answers reads of cached data from piece maps, with no call into the daemon."""
