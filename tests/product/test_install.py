"""The package works away from its checkout, however it was installed."""

import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from support import ROOT

from minitrain.forks.server import ADDRESS


def wheel():
    subprocess.run([sys.executable, "-m", "build", "--outdir", "dist", ROOT], check=True)
    return next(Path("dist").glob("*.whl"))


def git_url():
    return f"git+{ROOT.as_uri()}"


@pytest.mark.slow
@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_installed_copy_trains(tmp_path, monkeypatch, source):
    monkeypatch.delenv(ADDRESS, raising=False)  # forks would have the checkout on their path
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    venv.create("env")
    paths = sysconfig.get_paths("venv", vars=dict.fromkeys(["base", "platbase"], tmp_path / "env"))
    python = shutil.which("python", path=paths["scripts"])
    pip = [sys.executable, "-m", "pip", "--python", python]
    subprocess.run([*pip, "install", "--no-deps", source()], check=True)
    # Borrow the dependencies, which are large. The checkout itself stays off the path.
    Path(paths["purelib"], "borrowed.pth").write_text("\n".join(site.getsitepackages()))

    where = subprocess.check_output([python, "-c", "import minitrain; print(minitrain.__file__)"])
    command = shutil.which("minitrain", path=paths["scripts"])
    flags = "--steps 5 --nproc 2 --layers 1 --width 16 --batch-size 256"
    output = subprocess.check_output([command, "train", *flags.split()])

    assert Path(where.decode().strip()).is_relative_to(tmp_path)
    assert b"Validation loss" in output
