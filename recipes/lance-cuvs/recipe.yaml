context:
  version: ${{ env.get("LANCE_CUVS_VERSION") }}  # `pixi run package` reads it from VERSION
  python_min: "3.11"
  install: python -m pip install --no-deps --no-build-isolation

recipe:
  name: lance-cuvs
  version: ${{ version }}

source:
  path: ../..

build:
  noarch: python

about:
  description: Build Lance vector indexes on the GPU.

# tests/installs/check_conda.py installs and runs the two flavours.
outputs:
  - package:
      name: lance-cuvs-core
    build:
      script: ${{ install }} .
      python:
        entry_points:
          - lance-cuvs = lance_cuvs.cli:main
    requirements:
      host: ["python ${{ python_min }}.*", hatchling, pip]
      run:
        - python >=${{ python_min }}
        - llvmlite >=0.45,<0.51
        - numpy >=2
        - pyarrow >=16
        - pylance >=15,<16
        - rich >=13
        - threadpoolctl >=3.5
        - typer >=0.19.2
    tests:
      - script:
          - lance-cuvs --help
          - python tests/installs/main_job.py
        files:
          source: [tests/installs/*.py]
    about:
      summary: The front end of lance-cuvs, its command and its CPU backend

  - package:
      name: lance-cuvs-jit
    build:
      script: ${{ install }} ./jit
    requirements:
      host: ["python ${{ python_min }}.*", hatchling, pip]
      run:
        - ${{ pin_subpackage("lance-cuvs-core", exact=True) }}
        - python >=${{ python_min }}
        - cuda-bindings >=12.9.3,<14
        - cuda-nvvm-impl
        - cuda-nvvm-tools  # holds libdevice, which numba-cuda links into every kernel
        - cuda-pathfinder >=1.4,<2
        - cuda-version >=12,<14
        - libnvjitlink
        - numba >=0.62,<0.69
        - numba-cuda >=0.30.4,<0.31
    about:
      summary: The light flavour of lance-cuvs, with kernels compiled for the local GPU

  - package:
      name: lance-cuvs-full
    build:
      script: ${{ install }} ./prebuilt
    requirements:
      host: ["python ${{ python_min }}.*", hatchling, pip]
      run:
        - ${{ pin_subpackage("lance-cuvs-core", exact=True) }}
        - python >=${{ python_min }}
        - cuda-bindings >=12.9.3,<14
        - cuda-version >=12,<14
        - cuvs >=26.2,<27
        - cuda-pathfinder >=1.4,<2
        # Not `cupy`, which adds CUDA libraries that we never call. Its kernels are compiled at
        # run time, against the headers of cudart.
        - cupy-core >=14,<15
        - cuda-cudart-dev
        - cuda-nvrtc
    about:
      summary: The heavy flavour of lance-cuvs, on the precompiled libcuvs
