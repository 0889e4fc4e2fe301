"""The rules that every command keeps."""

# ruff: noqa: F811 (the imported fixture)
import inspect
import os
import subprocess
import sys

import lance
import pytest
import typer

import lance_cuvs
from command_line import QUICK, cli, write  # noqa: F401
from lance_cuvs.cli import app
from lance_cuvs.cli.messages import with_flags

ARTIFACT = lance_cuvs.IvfPqArtifactOutput
RENAMED = {"artifact_uri": "output", "model_uri": "output", "training": "model"}
FOR_TRAINING = (
    "index_type metric_type num_partitions num_sub_vectors num_bits sample_rate max_iters seed "
    "codes queries ivf_centroids m ef_construction"
)
pytestmark = pytest.mark.each_environment


@pytest.mark.parametrize(
    ("path", "function", "implied"),
    [
        ("train", lance_cuvs.train_ivf_pq, ""),
        ("build", lance_cuvs.train_ivf_pq, ""),
        ("build", lance_cuvs.build_ivf_pq_artifact, "training"),
        ("train", lance_cuvs.train_ivf, "dataset"),
        ("index", lance_cuvs.maintain_index, "commit"),
        ("encode", lance_cuvs.build_ivf_pq_artifact, FOR_TRAINING),
        ("index", lance_cuvs.build_segment, ""),
        ("tune", lance_cuvs.tune, ""),
        ("verify", ARTIFACT.verify, "self"),
        ("evaluate", ARTIFACT.evaluate, "self"),
        ("cache warm", lance_cuvs.warm_cache, ""),
    ],
)
def test_every_argument_of_the_api_is_an_option_with_the_same_default(path, function, implied):
    command = typer.main.get_command(app)
    for name in path.split():
        command = command.commands[name]
    options = {option.name: option for option in command.params}
    for name, parameter in inspect.signature(function).parameters.items():
        if name not in implied.split():
            option = options.get(name) or options[RENAMED[name]]
            if type(parameter.default) in (int, str):
                assert f"[default: {parameter.default}]" in option.help
            elif type(parameter.default) is bool and name != "progress":
                assert option.default is parameter.default


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "lance_cuvs", "build", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "--num-partitions" in done.stdout
    assert "typer" in imported
    assert not imported & {"lance", "pyarrow", "numpy"}


@pytest.mark.parametrize(
    ("line", "status", "expected"),
    [
        ("bild", 2, "No such command"),
        ("build d.lance", 2, "--output"),
        ("build absent -o a", 1, "no Lance dataset"),
        ("build d.lance -o 'a\nb'", 1, "control character"),
        ("build d.lance -o a --column id", 1, "not a vector"),
        ("build d.lance -o a --metric manhattan", 1, "--metric-type 'manhattan'"),
        ("tune d.lance --target-recall 0.9 --distance-type manhattan", 1, "type 'manhattan'"),
        ("build d.lance -o a --num-sub-vectors 5", 1, "--num-sub-vectors 5 must divide"),
        ("build d.lance -o a --memory-limit lots", 1, "--memory-limit 'lots' is not a size"),
        ("build d.lance -o a --batch-size 0", 2, "--batch-size"),
        ("build d.lance -o a --shard-strategy all", 2, "forced"),
        ("build d.lance -o a --fragment-ids 9", 1, "--fragment-ids holds [9]"),
        ("build d.lance -o a --fragment-ids ''", 2, "empty"),
        ("build d.lance -o a --ray-address 127.0.0.1:1", 2, "needs --executor ray"),
        ("build d.lance -o a --executor ray --devices 0", 2, "Ray assigns"),
        ("index d.lance -o a --index-type IVF_XY", 1, "--index-type 'IVF_XY'"),
        ("index d.lance -o a --name ' '", 1, "--name ' ' cannot name"),
        ("index d.lance -o a --target-partition-size 0", 1, "--target-partition-size 0"),
        ("encode d.lance -o a --model absent", 1, "no model file"),
        ("inspect d.lance", 1, "no artifact"),
        ("evaluate a --nprobes 1,024", 2, "not a list of numbers"),
        ("evaluate a --target-recall 90", 2, "0.9 or 90%"),
    ],
)
def test_bad_input_gets_one_line_and_one_document_before_any_work(cli, line, status, expected):
    plain = cli(line, status=status)
    assert plain.out == ""
    assert plain.err.startswith("error: ") and plain.err.count("\n") == 1
    assert expected in cli(line, "--json", status=status).document["error"]["message"]
    assert not os.path.exists("a")


@pytest.mark.parametrize(
    "words",
    [
        "--storage-option hunter2",
        "--storage-option aws_secret_access_key hunter2",
        "--storage-option aws_secret_access_key=hunter2 --column hunter2",
        "--storage-option region=x aws_secret_access_key=hunter2",
        "--storage-options=aws_secret_access_key=hunter2",
    ],
)
def test_a_mistyped_line_does_not_repeat_its_secret(cli, words):
    outcome = cli(f"build d.lance -o a --json {words}", status=1 if "--column" in words else 2)
    assert "hunter2" not in outcome.out + outcome.err


@pytest.mark.parametrize("flag", ["--metric", "--metric-type", "--distance-type"])
def test_the_metric_goes_by_lances_and_lancedbs_names(cli, flag):
    trained = cli(f"train d.lance -o m {flag} dot {QUICK} --json")
    assert trained.document["model"]["metric_type"] == "Dot"


def test_json_stays_alone_when_other_code_prints(cli, monkeypatch):
    build = lance_cuvs.build_ivf_pq_artifact

    def noisy(*arguments, **options):
        print("from Python")
        os.write(1, b"from C\n")
        return build(*arguments, **options)

    monkeypatch.setattr(lance_cuvs, "build_ivf_pq_artifact", noisy)
    outcome = cli(f"build d.lance -o a {QUICK} --json")
    assert outcome.document["report"]["rows_indexed"] == 900
    assert "from Python" in outcome.err and "from C" in outcome.err


def test_a_warning_is_one_line_and_is_in_the_document(cli):
    lance.dataset("d.lance").update({"vector": "NULL"}, where="id < 600")
    outcome = cli(f"train d.lance -o m {QUICK} --no-progress --json")
    warnings = outcome.document["warnings"]
    assert "null" in warnings[0]
    assert outcome.err.splitlines() == [f"warning: {each}" for each in warnings]


def test_names_are_neither_markup_nor_escapes(cli):
    name = "[bold]é[/x]\x1b[31m\n"
    write("odd.lance", [name])
    built = cli(f"build odd.lance {QUICK} -o", "\x9b2J")
    failed = cli("inspect", name, status=1)
    assert "[bold]é[/x]\\x1b[31m\\n" in built.out
    assert "[bold]é[/x]\\x1b[31m\\n" in failed.err
    assert not {"\x1b", "\x9b"} & set(built.out + built.err + failed.err)


def test_keywords_become_options_but_names_are_left_alone():
    message = "/runs/seed=1 lacks 'my num_bits x'; lower num_partitions, or pass overwrite=True."
    assert with_flags(message) == (
        "/runs/seed=1 lacks 'my num_bits x'; lower --num-partitions, or pass --overwrite."
    )


def test_info_says_what_auto_picks_and_why(cli, monkeypatch):
    assert "Picks cpu. LANCE_CUVS_BACKEND is cpu" in cli("info").out
    monkeypatch.delenv("LANCE_CUVS_BACKEND")
    document = cli("info --json").document
    usable = [name for name, flavour in document["flavours"].items() if flavour["usable"]]
    assert document["auto"]["backend"] in (usable or ["cpu"])
    assert bool(usable) == bool(document["devices"])
    assert document["versions"]["lance-cuvs-core"] == lance_cuvs.__version__


def test_the_cache_commands_reach_the_cache(cli, monkeypatch, tmp_path):
    pytest.importorskip("lance_cuvs_jit")
    monkeypatch.setenv("LANCE_CUVS_CACHE_DIR", str(tmp_path / "cache"))
    assert cli("cache --json").document["directory"] == str(tmp_path / "cache")
    assert cli("cache clear --json").document["kernels"] == 0
    assert "not a GPU architecture" in cli("cache warm --arch hopper", status=1).err
    # Compiling takes many seconds, and has its own tests.
    asked = []
    monkeypatch.setattr(
        lance_cuvs, "warm_cache", lambda *args, **named: asked.append((args, named))
    )
    cli("cache warm --dimension 16,768 --arch sm_90 --arch 8.6")
    assert asked == [(([16, 768],), {"architectures": ["sm_90", "8.6"], "index_types": None})]
