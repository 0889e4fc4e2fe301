"""`build`, `train` and `encode`: what is reused or refused, and the Python that is printed."""

# ruff: noqa: F811 (the imported fixture)
import os
import sys
from pathlib import Path

import pytest

import lance_cuvs
from command_line import QUICK, ROWS, cli, indexed_rows, write  # noqa: F401
from lance_cuvs.artifact import ArtifactWriter
from s3_server import ACCESS_KEY, SECRET_KEY

BUILD = f"build d.lance -o a {QUICK}"


def interrupt(cli, line):
    """Ctrl-C once the shards are written."""

    def stop(*_):
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ArtifactWriter, "commit", stop)
        assert "Repeat the command to resume" in cli(line, status=130).err


def test_build_equals_train_then_encode_and_the_api(cli):
    options = f"{QUICK} --metric COSINE --num-sub-vectors 8 --seed 7 --sample-rate 9"
    cli(f"build d.lance -o a {options} --host-memory-limit '1 GiB' --devices cpu")
    cli(f"train d.lance -o m {options}")
    cli("encode d.lance -o b --model m --batch-size 100 --shard-strategy Single")
    sizes = {"num_partitions": 4, "num_sub_vectors": 8, "num_bits": 4, "sample_rate": 9}
    model = lance_cuvs.train_ivf_pq(
        "d.lance", "vector", metric_type="cosine", max_iters=3, seed=7, **sizes
    )
    for root in "ab":
        found = lance_cuvs.IvfPqArtifactOutput.load(root).training
        assert found.to_model().fingerprint() == model.to_model().fingerprint()


def test_one_of_several_vector_columns_must_be_named(cli):
    write("two.lance", ["u", "v"])
    assert "'u', 'v'" in cli("build two.lance -o a", status=1).err
    assert cli(f"build two.lance -o a {QUICK} --column v --json").document["column"] == "v"
    assert "column, 'v'" in cli("build two.lance -o a --column u", status=1).err


@pytest.mark.parametrize("overwrite", ["", "--overwrite"])
def test_an_interrupted_build_resumes_without_training(cli, overwrite):
    if overwrite:
        cli(f"{BUILD} --metric dot")
    interrupt(cli, f"{BUILD} --seed 5 {overwrite}")
    resumed = cli(f"{BUILD} --seed 5 {overwrite} --json")
    assert not resumed.trained
    assert resumed.document["report"]["resumed_rows"] == ROWS
    assert resumed.document["model"]["metric_type"] == "L2"


@pytest.mark.parametrize("finished", [False, True])
def test_a_saved_model_that_contradicts_an_option_is_refused(cli, finished):
    cli(BUILD) if finished else interrupt(cli, BUILD)
    for option in (
        "--metric dot",
        "--num-partitions 5",
        "--num-sub-vectors 8",
        "--num-bits 8",
        "--seed 1",
        "--sample-rate 7",
        "--max-iters 4",
    ):
        refused = cli(f"{BUILD} {option}", status=1)
        assert option.split()[0] in refused.err and "--overwrite" in refused.err
    agreed = cli("build d.lance -o a --metric euclidean --seed 0 --num-sub-vectors 4")
    assert "Reusing the model" in agreed.err and not agreed.trained


def test_an_option_that_a_model_does_not_record_is_warned_of(cli):
    trained = lance_cuvs.train_ivf_pq("d.lance", "vector", num_bits=4, max_iters=2)
    model = lance_cuvs.IvfPqTrainingOutput.from_arrays(
        trained.ivf_centroids(), trained.pq_codebook(), metric_type="l2", num_bits=4
    )
    lance_cuvs.build_ivf_pq_artifact("d.lance", "vector", artifact_uri="a", training=model)
    assert (
        "warning: The saved model does not record --seed" in cli("build d.lance -o a --seed 3").err
    )


@pytest.mark.parametrize("change", ["finished", "option left out", "new data", "damaged model"])
def test_overwrite_trains_again_unless_it_resumes_the_same_job(cli, change):
    line = f"{BUILD} --metric dot"
    cli(line) if change == "finished" else interrupt(cli, line)
    if change == "new data":
        write("d.lance", seed=1, mode="overwrite")
    if change == "damaged model":
        Path("a/_lance_cuvs/model.arrow").write_text("damaged")
    assert cli(BUILD if change == "option left out" else line, "--overwrite").trained


@pytest.mark.parametrize("command", ["build", "train"])
@pytest.mark.parametrize("output", ["mine", "mine/notes", "mine/notes/a", "d.lance/a", "."])
def test_a_bad_output_is_refused_before_training(cli, command, output):
    os.mkdir("mine")
    Path("mine/notes").write_text("keep")
    assert not cli(f"{command} d.lance -o {output} {QUICK} --overwrite", status=1).trained
    assert Path("mine/notes").read_text() == "keep"


def test_train_replaces_a_model_only_when_told_to(cli):
    cli(f"train d.lance -o m {QUICK}")
    assert "--overwrite" in cli(f"train d.lance -o m {QUICK} --metric dot", status=1).err
    cli(f"train d.lance -o m {QUICK} --metric dot --overwrite")
    assert lance_cuvs.IvfPqTrainingOutput.load("m").metric_type == "Dot"


def test_a_missing_ray_is_met_before_training(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    refused = cli(f"{BUILD} --executor ray", status=1)
    assert "lance-cuvs-core[ray]" in refused.err and not refused.trained


def test_the_printed_python_finalizes_the_encoded_version_whatever_the_names(cli, tmp_path):
    name = "it's \"é\" [b] {x}'); 1 #"
    write(f"{name}.lance", [name])
    code = cli(f"build {QUICK} -o", f"{name}\\n\u202e", f"{name}.lance").code
    write(f"{name}.lance", [name], mode="append")
    os.chdir(tmp_path.parent)
    exec(code, {})
    assert indexed_rows(tmp_path / f"{name}.lance") == ROWS


@pytest.mark.parametrize("ids", ["0,2", "'[2, 0]'", "0 --fragment-ids 2"])
def test_the_printed_python_commits_chosen_fragments_as_a_segment(cli, ids):
    exec(cli(f"{BUILD} --fragment-ids {ids} --json").document["finalize"], {})
    assert indexed_rows("d.lance") == ROWS * 2 // 3


def test_the_printed_python_finalizes_from_s3_and_holds_no_secret(cli, s3, monkeypatch):
    uri = s3.uri("cli/d.lance")
    write(uri, storage_options=s3.options)
    options = [f"--storage-option={key}={value}" for key, value in s3.options.items()]
    built = cli(f"build {uri} -o {s3.uri('cli/a')} {QUICK}", *options)
    assert SECRET_KEY not in built.out + built.err and ACCESS_KEY not in built.out + built.err
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", ACCESS_KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET_KEY)
    exec(built.code, {})
    assert indexed_rows(uri, storage_options=s3.options) == ROWS


def test_devices_from_the_environment_fail_on_ray_but_are_no_usage_error(cli, monkeypatch):
    monkeypatch.setenv("LANCE_CUVS_DEVICES", "0")
    refused = cli(f"{BUILD} --executor ray --backend gpu --json", status=1)
    assert refused.document["error"]["type"] == "InvalidArgumentError"
    assert "LANCE_CUVS_DEVICES cannot be used" in refused.err and not refused.trained
