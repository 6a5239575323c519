"""Monitoring of a mount: counters, status, metrics, log and trace."""
