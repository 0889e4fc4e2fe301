"""Running the command in this process, on small datasets."""

import json
import shlex
from dataclasses import dataclass

import lance
import numpy as np
import pyarrow as pa
import pytest

from lance_cuvs import Segment
from lance_cuvs.cli import main

ROWS = 900
QUICK = "--num-partitions 4 --num-bits 4 --max-iters 3"


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def document(self):
        return json.loads(self.out)

    @property
    def code(self):
        return self.out[self.out.index("# To finalize") :]

    @property
    def trained(self):
        return "train_ivf:" in self.err


@pytest.fixture
def cli(capfd, monkeypatch, tmp_path):
    """Runs a line, then any further words as they are, beside a dataset called `d.lance`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LANCE_CUVS_BACKEND", "cpu")
    monkeypatch.delenv("LANCE_CUVS_DEVICES", raising=False)
    write("d.lance")

    def run(line, *words, status=0):
        capfd.readouterr()
        outcome = Outcome(main([*shlex.split(line), *words]), *capfd.readouterr())
        assert outcome.status == status, outcome.err
        assert "Traceback" not in outcome.err
        return outcome

    return run


def before_the_commit(monkeypatch, *actions, checked=True):
    """Act on the dataset at each attempt, after its segment has been checked or just before."""
    check, pending = Segment.commit_options, list(actions)

    def commit_options(*arguments, **options):
        result = check(*arguments, **options) if checked else None
        if pending:
            pending.pop(0)(lance.dataset("d.lance"))
        return result or check(*arguments, **options)

    monkeypatch.setattr(Segment, "commit_options", commit_options)


def vectors(rows=ROWS, seed=0):
    return np.random.default_rng(seed).normal(size=(rows, 16)).astype(np.float32)


def write(uri, columns=("vector",), seed=0, **options):
    lists = pa.FixedSizeListArray.from_arrays(vectors(seed=seed).ravel(), 16)
    table = pa.table({"id": np.arange(ROWS), **dict.fromkeys(columns, lists)})
    return lance.write_dataset(table, uri, max_rows_per_file=ROWS // 3, **options)


def indexed_rows(uri, **options):
    dataset = lance.dataset(uri, **options)
    (index,) = dataset.describe_indices()
    return dataset.stats.index_stats(index.name)["num_indexed_rows"]
