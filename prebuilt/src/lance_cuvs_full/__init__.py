"""The `prebuilt` backend: precompiled libcuvs, with CuPy for its device arrays."""
