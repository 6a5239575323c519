"""Decides which version of each source is served, and keeps to it across daemons."""
