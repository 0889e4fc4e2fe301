"""Encoding shards and building graphs on a Ray cluster. This is imported only for `executor="ray"`."""
