"""Timing beside the peers that are installed and the machine's limits."""
