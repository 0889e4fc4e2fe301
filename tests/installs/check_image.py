"""The steps of deploy/Dockerfile, and then the CronJob's command in what they made.

No container engine is needed: this Python stands in for the base image, and a folder for /opt.
"""

import json
import re
import shlex
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from fresh_environments import CHECKOUT, run, without_system_toolkit

CRONJOB = yaml.safe_load((CHECKOUT / "deploy/cronjob.yaml").read_text())
(CONTAINER,) = CRONJOB["spec"]["jobTemplate"]["spec"]["template"]["spec"]["containers"]
LOADS_EVERY_KERNEL = """
from lance_cuvs.model.quantizers import CODINGS
from lance_cuvs_jit import cache, compiler
for dimension in (8, 128, 768, 4096):
    tiling = compiler.tiling_for((9, 0), dimension)
    specs = [spec for coding in CODINGS for spec in compiler.kernel_specs(tiling, coding)]
    specs += compiler.graph_specs(tiling.family) + compiler.search_specs(tiling.family)
    assert len(cache.binaries(specs, (9, 0))) == len(set(specs))
"""
SERVES_A_CATALOG = """
import sys, lance, numpy as np, pyarrow as pa
from lance.namespace import DirectoryNamespace, RestAdapter
values = np.random.default_rng(0).standard_normal(1000 * 16, np.float32)
rows = pa.table({"vector": pa.FixedSizeListArray.from_arrays(values, 16)})
lance.write_dataset(rows, namespace_client=DirectoryNamespace(root=sys.argv[1]), table_id=["docs"])
with RestAdapter("dir", {"root": sys.argv[1]}, host="127.0.0.1", port=0) as server:
    print(server.port, flush=True)
    sys.stdin.read()
"""


class Image:
    def __init__(self, root):
        self.root, self.entrypoint = root, None
        self.variables = {"PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin"}

    def build(self, dockerfile):
        text = dockerfile.replace("\\\n", "").replace("/opt/", f"{self.root}/")
        for verb, rest in re.findall(r"^([^#\s]+) (.*)", text, re.M):
            if verb == "FROM":
                assert rest == "python:{}.{}-slim".format(*sys.version_info)
            elif verb in ("ARG", "ENV"):
                expanded = rest.replace("$PATH", self.variables["PATH"])
                self.variables.update(word.split("=", 1) for word in shlex.split(expanded))
            elif verb == "COPY":
                self._copy(*rest.split())
            elif verb == "RUN":
                run(*self.prefix(), "sh", "-c", rest, cwd=self.root)
            elif verb == "ENTRYPOINT":
                self.entrypoint = json.loads(rest)
            else:
                assert verb == "USER" and rest.isdigit()  # or runAsNonRoot refuses the image

    def _copy(self, *paths):
        *sources, target = paths
        Path(target).mkdir(parents=True, exist_ok=True)
        for source in (CHECKOUT / each for each in sources):
            if source.is_dir():
                shutil.copytree(source, target, dirs_exist_ok=True)
            else:
                shutil.copy(source, target)

    def prefix(self, **more):
        settings = (f"{name}={value}" for name, value in (self.variables | more).items())
        return [*without_system_toolkit(), "env", *settings]


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    built = Image(tmp_path_factory.mktemp("opt"))
    built.build((CHECKOUT / "deploy/Dockerfile").read_text())
    return built


def test_any_user_finds_every_kernel_compiled(image):
    run(*image.prefix(LANCE_CUVS_CACHE_MODE="load-only"), "python", "-c", LOADS_EVERY_KERNEL)
    folder = Path(image.variables["LANCE_CUVS_CACHE_DIR"])
    assert all(path.stat().st_mode & stat.S_IROTH for path in (folder, *folder.iterdir()))


def test_the_cronjobs_command_indexes_a_catalog_and_never_falls_back(image, tmp_path):
    serve = [*image.prefix(), "python", "-c", SERVES_A_CATALOG, tmp_path]
    with subprocess.Popen(serve, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        secret = {
            "CATALOG_URI": f"http://127.0.0.1:{int(server.stdout.readline())}",
            "CATALOG_TOKEN": "dummy-token",
        }
        words = [re.sub(r"\$\((\w+)\)", lambda at: secret[at[1]], w) for w in CONTAINER["args"]]
        variables = {each["name"]: each["value"] for each in CONTAINER["env"]}
        variables |= {"HOME": "/nonexistent", "CUDA_VISIBLE_DEVICES": ""}

        def night(**changes):
            command = [*image.prefix(**variables | changes), *image.entrypoint, *words]
            return subprocess.run(command, capture_output=True, text=True)

        refused, built = night(), night(LANCE_CUVS_BACKEND="cpu")
    assert refused.returncode == 1 and "NVIDIA driver" in refused.stdout
    assert built.returncode == 0 and built.stdout.startswith("docs (vector): Built vector_idx")
    assert "Committed" in built.stderr and "dummy-token" not in built.stderr
