"""Training a model: sampling a source, fitting it, and choosing the type if none is named."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.backends.selector import Choice, choose
from lance_cuvs.build.costs import cpu_seconds
from lance_cuvs.build.resources import Resources
from lance_cuvs.build.tally import Tally
from lance_cuvs.build.train.plan import fewest_sample_rows
from lance_cuvs.build.train.residence import Needs, keep_resident
from lance_cuvs.build.train.sample_place import SamplePlace
from lance_cuvs.build.train.sampling import Sampler, share_read
from lance_cuvs.build.train.survey import Survey, own_sample_rows
from lance_cuvs.build.train.unpacking import trained_shape, unpacking_loader
from lance_cuvs.build.warnings import (
    balance_warnings,
    emptiness_warnings,
    left_out_aside,
    left_out_warnings,
)
from lance_cuvs.lance_io.source import Source
from lance_cuvs.model import Model, ModelShape
from lance_cuvs.model.quantizers import QUANTIZERS
from lance_cuvs.model.quantizers.base import Learnt
from lance_cuvs.model.spec import ResolvedSpec
from lance_cuvs.model.trained import IvfTrainingOutput
from lance_cuvs.numerics.screening import widened
from lance_cuvs.runtime.device import CPU, usable_cores
from lance_cuvs.runtime.errors import InvalidDataError, log
from lance_cuvs.runtime.progress import Progress
from lance_cuvs.runtime.report import Report
from lance_cuvs.runtime.threads import single_threaded_blas
from lance_cuvs.runtime.wording import counted
from lance_cuvs.segment.old_releases import Readers
from lance_cuvs.training import hubs
from lance_cuvs.training.choice import FEWEST_ROWS, Undecided
from lance_cuvs.training.contract import TrainingOptions
from lance_cuvs.training.search_codes import training as search

_TYPICAL_ITERATIONS = 20
_FEWEST_CODEBOOK_ROWS = 1 << 16
_FEWEST_GRAPH_ROWS = 1 << 14
_MOSTLY_VALID = 0.8


@dataclass(frozen=True)
class TrainingJob:
    source: Source
    spec: ResolvedSpec
    filter_nan: bool = True
    centroids: NDArray[Any] | None = None
    """Centroids to use instead of training any, in the column's type."""
    queries: NDArray[np.float64] | None = None
    """The queries that search codes learn from, as points."""
    readers: Readers | None = None
    """The Lance releases that read the table. A type that they search wrongly is not chosen."""
    residence: ExitStack | None = None
    """Given if the rows will be read again. A column on a store may be kept until it closes."""

    @cached_property
    def shape(self) -> ModelShape:
        spec, column = self.spec, self.source.column
        column.metric(spec.metric_type)
        width = column.dimension
        quantizer = spec.quantizer_for(width) if spec.index_type else Undecided(width)
        shape = ModelShape(spec.metric_type, 1, quantizer, column.dtype, spec.graph())
        return replace(shape, num_partitions=spec.partitions_for(self.source.num_vectors, shape))


class _FewerPartitions(Exception):
    """Restarts training with fewer partitions, as many sampled rows have no valid vector."""


def train(
    job: TrainingJob, resources: Resources, progress: Progress
) -> tuple[IvfTrainingOutput, list[str]]:
    """Sample the source and train a model. Return it, and the warnings for the caller."""
    options = job.spec.recorded(job.source.num_vectors)

    def after_sampling(stage: str, done: int, total: int) -> None:
        if stage not in ("read", "sample"):  # which have been reported as done
            progress(stage, done, total)

    try:
        model, report, warnings = _train(job, resources, progress)
    except _FewerPartitions as fewer:
        job = replace(job, spec=replace(job.spec, num_partitions=fewer.args[0]))
        model, report, warnings = _train(job, resources, after_sampling)
    training = IvfTrainingOutput.from_model(model, replace(report, options=options))
    log.info("Trained %s, on %s.", training.describe(), counted(report.rows_indexed, "row"))
    for note in report.notes:
        log.info("%s", note)
    return training, warnings


def _train(
    job: TrainingJob, resources: Resources, progress: Progress
) -> tuple[Model, Report, list[str]]:
    source, spec, shape, tally = job.source, job.spec, job.shape, Tally()
    notes: list[str] = []
    on_bits, given = shape.metric.on_bits, job.centroids
    with tally.timing("total"):
        with tally.timing("start"):
            choice = _choose(job, resources)
        if job.residence and source.is_remote:
            # Kept on one of several GPUs, the column would be lost to all if that one failed.
            device = CPU if resources.shard_strategy == "forced" else choice.devices[0]
            with tally.timing("read"):
                kept = keep_resident(
                    job.residence, source, device, resources.limits,
                    _needs(job, choice), progress,
                )  # fmt: skip
            notes += [kept] if kept else []
        with tally.timing("start"):
            limits = resources.limits.beside(source.shelf)
            place = SamplePlace(
                choice, trained_shape(shape), limits, wanted_rows(job), _codebook_rows(job)
            )
        plan = place.plan
        with place.trainer() as trainer:
            with tally.timing("sample"), single_threaded_blas():
                polled, survey = hubs.PolledRows(shape, plan.sample_rows), None
                onlookers = [polled.keep]
                if spec.index_type is None:
                    survey = Survey(source, shape, plan, available_rows(job), spec.seed)
                    onlookers.append(survey.look_at)
                sampler = Sampler(source, plan, shape, job.filter_nan, onlookers)
                loader = partial(unpacking_loader, trainer) if on_bits else trainer.loader
                rows = sampler.fill(loader, spec.seed, tally, progress)
            _follow_valid_rows(job, rows, tally)
            if sampler.run_rows > 1:
                notes.append(f"The sample was drawn in runs of {sampler.run_rows:,} rows.")
            _require_rows(job, rows, tally)

            with ThreadPoolExecutor(1, "lance-cuvs-poll") as pool:
                may_move = given is None and not (shape.graph or on_bits)
                voters = polled.among_first(rows if may_move else 0)
                votes = pool.submit(hubs.poll, voters, source.num_vectors, shape.metric, spec.seed)
                options = TrainingOptions(
                    plan.codebook_rows, spec.max_iters, spec.seed, progress, votes.result,
                    plan.threads, None if given is None else widened(given), notes, on_bits,
                )  # fmt: skip
                trained = trainer.train(rows, options)
            centroids = (
                np.packbits(trained.centroids > 0.5, axis=1) if on_bits else trained.centroids
            )
            if spec.ivf_centroids:
                assert given is not None
                centroids = given
            learnt = Learnt(
                centroids,
                trained.codewords,
                sampler.observed(),
                spec.seed,
                bool(spec.ivf_centroids),
            )

            if survey:
                misread = (job.readers or Readers(source.snapshot)).fault
                with tally.timing("choose"), single_threaded_blas():
                    chosen = survey.choose(learnt, tally.valid_share(rows), misread, progress)
                shape = replace(shape, quantizer=chosen.quantizer)
                learnt = replace(learnt, observed=chosen.observed)
            model, iterations = _model(shape, learnt), dict(trained.iterations)
            if spec.codes == "search":
                assert trained.sample is not None
                with tally.timing(search.STAGE):
                    found = search.train_for_search(
                        model, trained.sample, job.queries, spec.seed, plan.threads, progress
                    )
                model, iterations[search.STAGE] = found.model, found.trials
                notes.insert(0, found.note)

    warnings = left_out_warnings("the sampled rows", rows, tally.left_out)
    if survey:
        if shape.quantizer.index_type == "IVF_FLAT":
            warnings.append(chosen.reason)
        else:
            notes.insert(0, chosen.reason)
    else:
        warnings += shape.quantizer.warnings(model, learnt.observed)
    if not spec.ivf_centroids:  # whose sample is too small to judge by, so encoding does
        warnings += emptiness_warnings(trained.partition_sizes)
        warnings += balance_warnings(trained.partition_sizes, "look for duplicate vectors")
    warnings += place.warnings(rows)
    tally.traffic.update(source.meter.since_last())
    used = place.reports(rows, tally.seconds["total"])
    report = tally.added_to(
        choice.report(used),
        rows_indexed=rows,
        rows_rechecked=trained.rechecked,
        partition_sizes=trained.partition_sizes.tolist(),
        bytes_uploaded=sum(each.bytes_uploaded for each in used),
        iterations=iterations,
        seconds={**tally.seconds, **trained.seconds},
        notes=[*choice.backend.caveats, *place.notes(), *notes, *warnings],
    )
    return model, report, warnings


def _choose(job: TrainingJob, resources: Resources) -> Choice:
    """Choose the backend, by the time that the CPU would take."""
    shape, spec, wanted = trained_shape(job.shape), job.spec, wanted_rows(job)
    seconds = cpu_seconds(shape, wanted * min(spec.max_iters, _TYPICAL_ITERATIONS), coding=False)
    if spec.codes == "search":
        seconds += cpu_seconds(shape, search.TYPICAL_TRIALS * min(wanted, search.MOST_PAIRS))
    choice = choose(resources.request, shape, seconds)
    if resources.shard_strategy == "single":
        choice = replace(choice, devices=choice.devices[:1])
    return choice


def _codebook_rows(job: TrainingJob) -> int:
    codewords = job.shape.sub_spaces.size
    return max(job.spec.sample_rate * codewords, _FEWEST_CODEBOOK_ROWS) if codewords else 0


def _needs(job: TrainingJob, choice: Choice) -> Needs:
    shape, samples = trained_shape(job.shape), [wanted_rows(job)]
    memory = choice.backend.training_memory(shape, samples[0], _codebook_rows(job), usable_cores())
    if job.spec.index_type is None:
        samples.append(own_sample_rows(samples[0], available_rows(job)))
    read = sum(share_read(job.source, shape.num_partitions, rows) for rows in samples if rows)
    return Needs(memory, read)


def _model(shape: ModelShape, learnt: Learnt) -> Model:
    """Assemble the model from what training learnt. It has nearest codes, not search codes."""
    quantizer = shape.quantizer
    centroids, codebook = quantizer.trained(shape, learnt)
    quantizer = QUANTIZERS[quantizer.index_type](**asdict(quantizer))
    model = Model(shape.metric, centroids, quantizer, codebook, graph=shape.graph)
    return model.stored_as(shape.dtype)


def wanted_rows(job: TrainingJob) -> int:
    """Return the number of rows that the training sample should have, if memory allows."""
    quantizer, wanted = job.shape.quantizer, job.spec.sample_rate * fewest_sample_rows(job.shape)
    if job.spec.ivf_centroids:  # only the quantizer learns
        wanted = min(wanted, max(_codebook_rows(job), _FEWEST_CODEBOOK_ROWS))
    observed = quantizer.observed_rows if job.spec.index_type else FEWEST_ROWS
    if job.shape.graph:  # so few partitions would get too small a sample to come out even
        wanted = max(wanted, _FEWEST_GRAPH_ROWS * (job.shape.num_partitions > 1))
    return min(max(wanted, observed), available_rows(job))


def available_rows(job: TrainingJob) -> int:
    """Return the most rows that a sample could hold, or raise if they are too few to train on."""
    # A multivector column's size is only an estimate, so leave room.
    available = job.source.num_vectors * (4 if job.source.column.multivector else 1)
    _require_rows(job, available, Tally())
    return available


def _follow_valid_rows(job: TrainingJob, rows: int, tally: Tally) -> None:
    if job.spec.num_partitions is None and rows and not job.source.column.multivector:
        share = tally.valid_share(rows)
        count = job.spec.partitions_for(int(share * job.source.num_vectors), job.shape)
        if share < _MOSTLY_VALID and count < job.shape.num_partitions:
            raise _FewerPartitions(count)


def _require_rows(job: TrainingJob, rows: int, tally: Tally) -> None:
    shape = job.shape
    is_choosing = job.spec.index_type is None
    if job.spec.ivf_centroids:
        shape = replace(shape, num_partitions=1)
    if rows >= (needed := max(fewest_sample_rows(shape), FEWEST_ROWS if is_choosing else 0)):
        return
    left_out = left_out_aside(tally.left_out)
    remedies = ["add rows"]
    if 0 < rows < shape.num_partitions:
        remedies.append("lower num_partitions")
    if 16 <= rows < shape.sub_spaces.size:
        remedies.append("use num_bits=4")
    bits = f" and num_bits={shape.sub_spaces.bits}" if shape.sub_spaces.size else ""
    task = f"Training with num_partitions={job.shape.num_partitions}{bits}"
    if is_choosing and shape.num_partitions < needed:
        task, remedies = "Choosing the type", [*remedies, "name an index_type"]
    raise InvalidDataError(
        f"{task} needs at least {needed} valid rows, but column {job.source.column.path!r} has "
        f"{rows}{left_out}; {', or '.join(remedies)}.",
        is_too_few_rows=rows + tally.unusable < needed,
    )
