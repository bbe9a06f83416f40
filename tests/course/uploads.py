"""Making submissions, as students hand them in."""

import csv
import io
import json
import os
import zipfile
from pathlib import Path

import pytest

FILE = "minitrain/precision/formats.py"
BLANK, SOLVED, REFERENCE = b"blank\n", b"solved\n", b"reference\n"

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs signals, links or bash")


def zipped(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def write(folder, files):
    for name, content in files.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_bytes(content)
    return Path(folder)


def workspace_for(task, folder, content):
    manifest = json.dumps({"tasks": [{"name": task}]}).encode()
    return {f"{folder}/course.json": manifest, f"{folder}/{FILE}": content}


def marks(path="grades/grades.csv"):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return {row["name"]: row for row in csv.DictReader(file)}
