"""A kernel's arguments, which the driver would take in any order and of any type."""

import numpy as np
import pytest

from lance_cuvs.backends.cuda.launching import ANY_ARRAY, INTEGER, REAL, DeviceArray, bound

PARAMETERS = {"data": ANY_ARRAY, "count": INTEGER, "scale": REAL, "labels": "int32"}
HALVES, LABELS = DeviceArray(64, np.dtype("f2"), 8), DeviceArray(128, np.dtype("i4"), 8)
RIGHT = {"labels": LABELS, "scale": 0.5, "count": 8, "data": HALVES}


def test_arguments_are_put_in_the_kernels_order():
    assert bound("settle", PARAMETERS, RIGHT) == (64, 8, 0.5, 128)
    assert bound("settle", PARAMETERS, RIGHT | {"labels": None, "count": True}) == (64, 1, 0.5, 0)


@pytest.mark.parametrize(
    "wrong",
    [{"labels": HALVES}, {"labels": 128}, {"count": LABELS}, {"count": None}, {"count": 8.0},
     {"scale": 1}, {"lables": LABELS}],
    ids=str,
)  # fmt: skip
def test_a_wrong_argument_is_named(wrong):
    with pytest.raises(TypeError, match=f"settle.*{next(iter(wrong))}"):
        bound("settle", PARAMETERS, RIGHT | wrong)


def test_carved_arrays_are_aligned_and_apart():
    parts = DeviceArray(256, np.dtype("u1"), 64).carve((3, "u1"), (5, "i4"), (2, "f8"))
    assert [(each.pointer, each.nbytes) for each in parts] == [(256, 3), (272, 20), (304, 16)]
