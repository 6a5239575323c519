"""Finds the inputs of a conversion, and reads each kind of input in blocks of records."""
