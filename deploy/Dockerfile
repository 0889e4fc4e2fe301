# From the top of a clone: docker build -f deploy/Dockerfile -t lance-cuvs .
FROM python:3.12-slim

# cu12 for a driver before 580. List your GPUs: T4 is sm_75, A100 sm_80, L4 sm_89, H100 sm_90.
ARG CUDA=cu13
ARG ARCH=sm_90

COPY README.md VERSION pyproject.toml /opt/source/
COPY src /opt/source/src
COPY jit /opt/source/jit
COPY recipes /opt/source/recipes
RUN python -m venv /opt/venv && \
    /opt/venv/bin/pip install --no-cache-dir /opt/source "/opt/source/jit[$CUDA]"

ENV PATH=/opt/venv/bin:$PATH LANCE_CUVS_CACHE_DIR=/opt/kernels
# Compiling needs no GPU. Keep this step last: any upgrade makes the kernels stale.
RUN lance-cuvs cache warm --arch "$ARCH"

USER 65534
ENTRYPOINT ["lance-cuvs"]
