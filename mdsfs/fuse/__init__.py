"""The pyfuse3 adapter, and the one place that picks an errno."""
