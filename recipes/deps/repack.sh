set -euf

# The builder turns the index off, and this recipe exists to fetch wheels.
unset PIP_NO_INDEX
"$PYTHON" -m pip install --no-deps --no-compile --only-binary :all: $WHEELS

# cuVS loads this library first. Unpatched, it brings in the system's libstdc++, which can be too
# old for conda's NCCL.
logger="$SP_DIR/rapids_logger/lib64/librapids_logger.so"
if [ -f "$logger" ]; then
    patchelf --add-rpath '$ORIGIN/../../../..' "$logger"
fi
