"""All that we know of how Lance lays out an index: its files, metadata and manifest entry.

Only the bytes of a row's code are elsewhere, with each quantizer's `fields` and `interleave`.
tests/segment/test_index_format.py compares each part with what Lance itself writes.
"""
