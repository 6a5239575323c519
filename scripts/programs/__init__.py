"""The Python behind scripts/demo, soak, shuffle-quality and systemd-check."""
