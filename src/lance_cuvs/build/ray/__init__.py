"""Encoding shards on a Ray cluster. This is imported only for `executor="ray"`."""
