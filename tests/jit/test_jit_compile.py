"""Machine code for every architecture, with no GPU."""

import pytest

pytest.importorskip("lance_cuvs_jit")

from lance_cuvs.quantizers import CODINGS
from lance_cuvs_jit.compiler import ARCHITECTURES, compile_all, kernel_specs
from lance_cuvs_jit.tiling import families_for, nearest_tiling

SHARED_KIB = {(7, 5): 64, (8, 0): 163, (9, 0): 227, (10, 0): 227}  # 99 on the others
EM_CUDA = 190


@pytest.mark.parametrize("capability", ARCHITECTURES, ids=str)
def test_every_kernel_compiles_to_machine_code(monkeypatch, capability):
    monkeypatch.setattr("lance_cuvs_jit.compiler._MAX_WORKERS", 1)  # each has to warm numba up
    tilings = {nearest_tiling(families_for(capability)[0], width) for width in (1, 4096)}
    specs = list(
        {spec for tiling in tilings for each in CODINGS for spec in kernel_specs(tiling, each)}
    )

    for spec, binary in zip(specs, compile_all(specs, capability), strict=True):
        assert binary.cubin[:4] == b"\x7fELF" and binary.cubin[18] == EM_CUDA
        assert f".text.{spec.name}".encode() in binary.cubin
    assert max(each.shared_bytes for each in tilings) <= SHARED_KIB.get(capability, 99) << 10
