"""Encoding rows into shards, on this host's devices."""
