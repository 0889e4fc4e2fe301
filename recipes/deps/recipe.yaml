# A test fixture: never publish it, because it would shadow the real packages.
#
# The makers' wheels, repacked under their real conda names, so that lance-cuvs can be installed
# with its true run dependencies where only a part of conda-forge, and no rapidsai, is reachable.
# Packages already in dist/deps are not rebuilt: delete that folder after a change here.
context:
  python: python 3.12.*

recipe:
  name: repacked-wheels
  version: "1"

build:
  dynamic_linking:
    binary_relocation: false
  python:
    skip_pyc_compilation: ["**/*.py"]

outputs:
  - package: { name: pylance, version: 15.0.0 }
    build:
      script:
        file: repack.sh
        env:
          WHEELS: pylance==15.0.0 lance-namespace==0.13.0 lance-namespace-urllib3-client==0.13.0
    requirements:
      host: ["${{ python }}", pip]
      run: [python, pyarrow >=14, pydantic >=2, python-dateutil, typing_extensions, urllib3]

  - package: { name: cuda-pathfinder, version: 1.10.2 }
    build:
      script: { file: repack.sh, env: { WHEELS: cuda-pathfinder==1.10.2 } }
    requirements:
      host: ["${{ python }}", pip]
      run: [python]

  - package: { name: cuda-bindings, version: 13.5.1 }
    build:
      script: { file: repack.sh, env: { WHEELS: cuda-bindings==13.5.1 } }
    requirements:
      host: ["${{ python }}", pip]
      run: [python, cuda-pathfinder >=1.4.2, cuda-version 13.*]

  - package: { name: cuda-core, version: 1.3.1 }
    build:
      script: { file: repack.sh, env: { WHEELS: cuda-core==1.3.1 } }
    requirements:
      host: ["${{ python }}", pip]
      run: [python, cuda-bindings 13.*, numpy]

  - package: { name: numba-cuda, version: 0.30.4 }
    build:
      script: { file: repack.sh, env: { WHEELS: numba-cuda==0.30.4 } }
    requirements:
      host: ["${{ python }}", pip]
      run:
        - python
        - cuda-bindings 13.*
        - cuda-cccl_linux-64
        - cuda-core
        - cuda-cudart-dev
        - cuda-nvrtc
        - cuda-nvvm-impl
        - cuda-pathfinder
        - libnvjitlink
        - numba >=0.60
        - packaging

  - package: { name: libcuvs, version: 26.10.0 }
    build:
      script:
        file: repack.sh
        env:
          # libcuvs needs nvJitLink 13.3 or later, which the channel may lack.
          WHEELS: >-
            libcuvs-cu13==26.10.0 libraft-cu13==26.10.0 librmm-cu13==26.10.0
            libkvikio-cu13==26.10.0 rapids-logger==0.3.0 nvidia-nvjitlink==13.5.79
    requirements:
      build: [patchelf]
      host: ["${{ python }}", pip]
      run:
        - python
        - cuda-nvrtc
        - cuda-pathfinder
        - cuda-version 13.*
        - libcublas
        - libcufile
        - libcurand
        - libcusolver
        - libcusparse
        - libstdcxx
        - nccl

  - package: { name: cuvs, version: 26.10.0 }
    build:
      script:
        file: repack.sh
        env:
          WHEELS: cuvs-cu13==26.10.0 pylibraft-cu13==26.10.0 rmm-cu13==26.10.0
    requirements:
      host: ["${{ python }}", pip]
      run: [python, cuda-bindings 13.*, libcuvs 26.10.*, numpy >=2]
