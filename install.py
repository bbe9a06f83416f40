"""Install minitrain into .venv, with the tested version of each package wherever those exist.

python install.py               the package
python install.py test lab      with these extras
python install.py --cpu         on Linux, without several GB of CUDA libraries
"""

import argparse
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
CPU_BUILDS = "https://download.pytorch.org/whl/cpu"
PINS = ROOT / "constraints.txt"
ANY_TORCH = "torch>=2.11,<3"


def pip_installs(python, *arguments):
    command = [str(python), "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    return subprocess.run([*command, *arguments], cwd=ROOT).returncode == 0


def install(venv, extras, cpu):
    """Return what went wrong, or None."""
    python = venv / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    if not python.exists() and subprocess.run([sys.executable, "-m", "venv", str(venv)]).returncode:
        return f"{venv} could not be made. On Debian and Ubuntu, install python3-venv first."

    [torch] = [line for line in PINS.read_text("utf-8").splitlines() if line.startswith("torch==")]
    source = ["--extra-index-url", CPU_BUILDS] if cpu else []
    package = f".[{','.join(extras)}]" if extras else "."
    if pip_installs(python, "--no-deps", *source, torch):
        if pip_installs(python, "--constraint", str(PINS), "--editable", package):
            return None
    elif not pip_installs(python, "--no-deps", *source, ANY_TORCH):
        return (
            f"pip found no {ANY_TORCH} for Python {platform.python_version()} on "
            f"{platform.system()} {platform.machine()}. It takes a network, a 64-bit Python "
            "that is not newer than torch, and on a Mac, Apple silicon."
        )
    # A Python that is newer than the pins has no builds of them.
    print("The tested versions could not be installed here. Trying other ones.", flush=True)
    if not pip_installs(python, "--editable", package):
        return "The install failed, for the reason that pip gives above."
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("extras", nargs="*", help="such as test, course, lab or hub")
    parser.add_argument("--cpu", action="store_true", help="take torch's build for the CPU")
    parser.add_argument("--venv", type=Path, default=ROOT / ".venv", help="another folder")
    flags = parser.parse_args()
    if sys.version_info < (3, 11) and not flags.venv.exists():
        return "minitrain needs Python 3.11 or newer: run this with one, or make PYTHON=python3.12"

    venv, is_new = flags.venv.resolve(), not flags.venv.exists()
    if is_new:
        print(f"Installing into {flags.venv}. This takes a few minutes.", flush=True)
    problem = "interrupted"
    try:
        problem = install(venv, flags.extras, flags.cpu)
    finally:
        if problem and is_new:  # or the next try, with another Python, would find this one's
            shutil.rmtree(venv, ignore_errors=True)
    return problem


if __name__ == "__main__":
    sys.exit(main())
