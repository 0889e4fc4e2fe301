"""An artifact from claiming its directory, or finding earlier work there, to the commit."""

from __future__ import annotations

import secrets
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Self

import numpy as np

from lance_cuvs.artifact import checksums, journal
from lance_cuvs.artifact.locks import locked
from lance_cuvs.artifact.overlap import refuse_overlap
from lance_cuvs.artifact.records import (
    Inventory,
    Manifest,
    Origin,
    Plan,
    Receipt,
    StoredFile,
    to_json,
)
from lance_cuvs.artifact.root import (
    DATA,
    MANIFEST,
    MODEL,
    OWN,
    PLAN,
    RECEIPTS,
    SIZES,
    VERSION_FILE,
    Root,
)
from lance_cuvs.artifact.shard_file import ShardWriter, lance_version
from lance_cuvs.artifact.stored import StoredArtifact
from lance_cuvs.lance_io import storage
from lance_cuvs.model.trained import IvfTrainingOutput
from lance_cuvs.runtime.errors import InvalidArtifactError, StorageError
from lance_cuvs.runtime.report import Report

OriginAt = Callable[[int], Origin | None]


class ArtifactWriter:
    """The driver's side of an artifact's build. It holds the lock until its `with` block ends."""

    def __init__(
        self,
        artifact_uri: storage.Uri,
        *,
        origin: Origin,
        training: IvfTrainingOutput,
        overwrite: bool,
        storage_options: storage.Options,
        origin_at: OriginAt | None,
        shard_rows: int,
        inventory: Inventory | None = None,
    ) -> None:
        """Find the finished artifact, resume matching work, or start.

        `training` is already rounded to the column's type. `origin_at` describes another version
        of the source, or gives None if it is gone; without it only `origin.version` is resumed.
        """
        model = training.to_model()
        self.finished: StoredArtifact | None = None
        """The artifact that was asked for, if it is already there. Nothing is left to do."""
        self.origin = origin
        self.inventory = inventory
        """The inventory of the work that was begun or resumed."""
        self.met_bad_row = False
        """Whether a row stopped the work that was resumed."""
        self.receipts: dict[int, Receipt] = {}
        """The receipts of the resumed shards, by index."""
        self.partition_sizes = np.zeros(training.num_partitions, np.int64)
        """The rows that the resumed shards have in each partition."""
        self._root, self._training = Root(artifact_uri, storage_options), training
        self._shape, self._fingerprint = model.shape, model.fingerprint()
        self._format = model.format_version
        self._recorded: dict[int, Receipt] = {}
        self._held = ExitStack()
        self._syncer = ThreadPoolExecutor(4, "lance-cuvs-sync")
        self._syncs: list[Future[None]] = []
        self._confirm_lock: Callable[[], object] | None = None
        """The check that we hold the lock. It is None unless the directory may be written."""
        with ExitStack() as on_failure:
            on_failure.push(self)
            with self._root.guarded("write"):
                refuse_overlap(artifact_uri, origin.uri)
                self._plan = self._claim(overwrite, origin_at, shard_rows)
            on_failure.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._confirm_lock = None
        # Ctrl-C does not wait for the disk: a resumed shard is trusted only by its checksum.
        self._syncer.shutdown(wait=False, cancel_futures=True)
        self._held.close()

    @property
    def shard_rows(self) -> int:
        return self._plan.shard_rows

    @property
    def writer(self) -> ShardWriter:
        return ShardWriter(self._root, self._plan.build_id, self._shape)

    def record(self, receipt: Receipt) -> None:
        """Make a shard survive a kill. Of two writes of one shard, the first recorded counts."""
        if receipt.build_id != self._plan.build_id:
            raise InvalidArtifactError(f"Shard {receipt.index} was written for another build.")
        with self._root.guarded("write"):
            self._confirm_writable()
            if self._recorded.setdefault(receipt.index, receipt) is receipt:
                name = journal.note(self._root, receipt)
                if receipt.file is not None:
                    self._sync_soon(receipt.file.name, name)

    def commit(self, num_shards: int, report: Report) -> StoredArtifact:
        root = self._root
        with root.guarded("commit"):
            self._confirm_writable()
            receipts = self._all_receipts(num_shards)
            version_file = lance_version(receipts, self._shape)
            version = checksums.of_bytes(VERSION_FILE, version_file)
            plan = replace(self._plan, inventory=None)
            report = report.with_text(partial(storage.redacted, options=root.options))
            sizes_file = self._write_sizes(report) if report.has_many_partitions else None
            manifest = Manifest(plan, receipts, version, report, self.inventory, sizes_file)
            artifact = StoredArtifact(root, manifest, self._training)
            root.write(MANIFEST, to_json(manifest, self._format))
            present = root.own_files()
            if absent := set(artifact.files) - present - {VERSION_FILE}:
                raise InvalidArtifactError(
                    f"{root.shown} lacks {min(absent)}, which was written for it; check that every "
                    "worker sees the same storage there, and repeat the call to resume."
                )
            self._sync_soon(MANIFEST, OWN, *([DATA] if manifest.has_data else []))
            for sync in self._syncs:
                sync.result()
            self._confirm_writable()
            root.commit(version_file)
            self._confirm_lock = None
        # The artifact is whole by now, and what is left beside it only takes room.
        with suppress(StorageError), root.guarded("tidy"):
            root.delete(present - set(artifact.files))
            root.remove_empty_directories()
        return artifact

    def abandon(self) -> None:
        """Remove the unfinished work, so that no later call resumes it."""
        with self._root.guarded("clear"):
            self._confirm_writable()
            self._confirm_lock = None
            self._root.delete(self._root.own_files())

    def note_bad_row(self) -> None:
        """Record that a bad row stopped the work.

        A call that leaves the row out can resume the shards, and any other may replace them.
        """
        assert self.inventory is not None
        plan = replace(self._plan, inventory=replace(self.inventory, met_bad_row=True))
        with self._root.guarded("write"):
            self._confirm_writable()
            self._root.write(PLAN, to_json(plan, self._format))

    def start_over(self, origin: Origin, shard_rows: int, inventory: Inventory) -> None:
        """Drop the shards but keep the model, and begin on another version of the source."""
        with self._root.guarded("clear"):
            self._confirm_writable()
            wait(self._syncs)
            self._syncs.clear()
            dropped = self._root.own_files() - {MODEL, PLAN}
            self.origin, self.inventory = origin, inventory
            self.receipts, self._recorded = {}, {}
            self.partition_sizes = np.zeros_like(self.partition_sizes)
            self._plan = self._begin(secrets.token_hex(8), shard_rows)
            self._root.delete(dropped)

    def _claim(self, overwrite: bool, origin_at: OriginAt | None, shard_rows: int) -> Plan:
        root = self._root
        # The first look creates nothing, and a finished artifact may be on read-only storage.
        if VERSION_FILE in root.survey() and not overwrite:
            return self._adopt_finished()
        confirm_lock = self._held.enter_context(locked(root))
        present = root.survey()
        if VERSION_FILE in present and not overwrite:
            return self._adopt_finished()
        self._confirm_lock = confirm_lock
        if PLAN in present and VERSION_FILE not in present:
            plan = root.readable(Plan, PLAN)
            obstacle: str | None = f"with a damaged {PLAN}"
            if plan:
                obstacle = obstacle_to(plan, self.origin, self._fingerprint, origin_at)
            if plan and not obstacle:
                return self._resume(plan, present)
            if not (overwrite or (plan and plan.met_bad_row)):
                raise root.occupied(f"unfinished work {obstacle}")
        if present:
            root.refuse_newer_format()
            root.delete(present)
        return self._begin(secrets.token_hex(8), shard_rows)

    def _adopt_finished(self) -> Plan:
        artifact = StoredArtifact.load(self._root.uri, self._root.options)
        if obstacle := obstacle_to(artifact.manifest.plan, self.origin, self._fingerprint, None):
            raise self._root.occupied(f"an artifact {obstacle}")
        artifact.check_files()
        self.finished, self.inventory = artifact, artifact.manifest.inventory
        return artifact.manifest.plan

    def _begin(self, build_id: str, shard_rows: int) -> Plan:
        model = self._training.to_bytes()
        origin = replace(self.origin, uri=storage.canonical(self.origin.uri))
        model_file = checksums.of_bytes(MODEL, model)
        plan = Plan(build_id, origin, shard_rows, self._fingerprint, model_file, self.inventory)
        self._root.write(MODEL, model)
        self._root.write(PLAN, to_json(plan, self._format))
        self._sync_soon(MODEL, PLAN, OWN)
        return plan

    def _resume(self, plan: Plan, present: set[str]) -> Plan:
        self.origin = replace(plan.origin, uri=self.origin.uri)
        self.met_bad_row = plan.met_bad_row
        self.inventory = plan.inventory and replace(plan.inventory, met_bad_row=False)
        journals = {name for name in present if name.startswith(RECEIPTS)}
        self.receipts, self.partition_sizes = journal.replay(
            self._root, journals, plan.build_id, self._shape.num_partitions
        )
        self._recorded = dict(self.receipts)
        kept = {receipt.file.name for receipt in self.receipts.values() if receipt.file}
        # A full disk needs the space of half-written shards back before anything is written.
        self._root.delete(present - kept - journals - {MODEL, PLAN})
        # The model has the same values, but its file may be damaged or hold another report.
        rewritten = self._begin(plan.build_id, plan.shard_rows)
        self._sync_soon(*kept)
        return rewritten

    def _write_sizes(self, report: Report) -> StoredFile:
        sizes = np.array(report.partition_sizes, "<i8").tobytes()
        self._root.write(SIZES, sizes)
        self._sync_soon(SIZES)
        return checksums.of_bytes(SIZES, sizes)

    def _all_receipts(self, num_shards: int) -> list[Receipt]:
        if odd := set(range(num_shards)) ^ self._recorded.keys():
            fault = "is missing" if min(odd) not in self._recorded else "is one too many"
            raise InvalidArtifactError(
                f"{self._root.shown} cannot be committed with {num_shards:,} shards: shard "
                f"{min(odd)} {fault}; repeat the call to resume."
            )
        return [self._recorded[index] for index in range(num_shards)]

    def _sync_soon(self, *names: str) -> None:
        self._syncs.append(self._syncer.submit(self._root.sync, *names))

    def _confirm_writable(self) -> None:
        confirm_lock = self._confirm_lock  # read once: another thread may end the build
        if confirm_lock is None:
            raise InvalidArtifactError(f"The build at {self._root.shown} has already ended.")
        confirm_lock()


def obstacle_to(
    plan: Plan, wanted: Origin, fingerprint: str, origin_at: OriginAt | None
) -> str | None:
    """Say why the work of `plan` is not for the wanted source and model, if it is not."""
    found = plan.origin
    if difference := found.other_than(wanted.uri, wanted.column):
        return difference
    if plan.model_fingerprint != fingerprint:
        return "for another model"
    if found.fragment_ids != wanted.fragment_ids:
        return "for other fragment_ids"
    if found.version != wanted.version:
        then = origin_at(found.version) if origin_at else None
        if then is None:
            return f"for version {found.version} of the source, not {wanted.version}"
        wanted = then
    if found.identity != wanted.identity:
        return f"for other data than version {found.version} of the source now holds"
    return None


def saved_training(
    artifact_uri: storage.Uri, storage_options: storage.Options = None
) -> IvfTrainingOutput | None:
    """Load the model of a finished or unfinished artifact, or return None if there is neither."""
    root = Root(artifact_uri, storage_options)
    with root.guarded("read"):
        if root.folder.size(PLAN) is None and root.folder.size(VERSION_FILE) is None:
            return None
        stored = root.folder.read(MODEL)
    return None if stored is None else IvfTrainingOutput.from_bytes(stored, f"{root.shown}/{MODEL}")
