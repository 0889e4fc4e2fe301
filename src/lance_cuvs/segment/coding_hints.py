"""How an index's codes are chosen, as its manifest entry says it.

A segment of ours has its whole search loss in `index.idx`. Lance drops that whenever it rewrites
the files, as a compaction does, but carries the hints along. So they have a summary of the loss.
"""

from __future__ import annotations

import base64
from collections.abc import Mapping
from contextlib import suppress

from lance_cuvs.model import Model
from lance_cuvs.model.quantizers.search_codes.loss import SearchLoss
from lance_cuvs.runtime.threads import single_threaded_blas

_CODES, _LOSS = "lance_cuvs.codes", "lance_cuvs.search_loss"


def coding_hints(codes: str, model: Model) -> dict[str, str]:
    hints = {} if codes == "nearest" else {_CODES: codes}
    if model.loss is not None:
        with single_threaded_blas():  # waking and parking its threads takes longer than the work
            hints[_LOSS] = base64.b64encode(model.loss.summary()).decode()
    return hints


def codes_asked(hints: Mapping[str, str]) -> str:
    return hints.get(_CODES, "nearest")


def summarised_loss(hints: Mapping[str, str], dimension: int) -> SearchLoss | None:
    with suppress(KeyError, ValueError):
        return SearchLoss.from_summary(base64.b64decode(hints[_LOSS]), dimension)
    return None
