"""Builds the serving process from its parts, and stops it."""
