"""What other machines do differently, as far as it can be imitated on this one."""

import runpy
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from pythons import run_python
from support import ROOT

import minitrain
from minitrain.activations import replay
from minitrain.common import files
from minitrain.course import processes
from minitrain.errors import UserError
from minitrain.parallel import collectives
from minitrain.trainer import fit, machine
from minitrain.trainer.config import TrainConfig, resolve
from minitrain.trainer.machine import bf16_notes, find_device
from minitrain.trainer.max_memory import choose


def test_the_random_state_covers_every_gpu_and_not_just_the_current_one(monkeypatch):
    states = ["first", "second"]
    gpus = SimpleNamespace(
        device_count=lambda: 2,
        get_rng_state=lambda device=0: states[device],
        set_rng_state=lambda state, device=0: states.__setitem__(device, state),
    )
    monkeypatch.setattr(replay, "_devices_in_use", lambda: ["cpu", "cuda"])
    monkeypatch.setattr(torch, "get_device_module", lambda _: gpus)
    snapshot = replay.RandomState()
    states[:] = ["moved on", "moved on"]
    snapshot.restore()
    assert states == ["first", "second"]


@pytest.mark.parametrize(
    ("driver_works", "cards", "default", "complaint"),
    [
        (True, [(7, 5), (9, 0)], "cuda", None),
        (True, [(13, 0)], "cuda", None),
        (False, [(9, 0)], "cpu", "driver"),
        (True, [(6, 1)], "cpu", "too old"),
    ],
)
def test_a_gpu_that_torch_cannot_use_is_not_the_default(
    monkeypatch, driver_works, cards, default, complaint
):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: driver_works)
    monkeypatch.setattr(torch.cuda, "get_device_capability", cards.__getitem__)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "compute_120"])
    assert find_device(None) == default
    if complaint:
        with pytest.raises(UserError, match=complaint):
            find_device("cuda")


def test_without_nccl_a_gpu_serves_one_rank_and_no_more(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(torch.cuda, "get_arch_list", list)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(collectives.dist, "is_nccl_available", lambda: False)
    assert (find_device(None, 1, True), find_device(None, 2, True)) == ("cuda", "cpu")
    with pytest.raises(UserError, match="need NCCL"):
        find_device("cuda", 2, True)

    backends = []
    monkeypatch.setattr(
        collectives.dist, "init_process_group", lambda name, **_: backends.append(name)
    )
    for name, value in {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}.items():
        monkeypatch.setenv(name, value)
    collectives.join_group("cuda", timeout=1)
    assert backends == ["gloo"]


@pytest.mark.parametrize(("card", "is_slow"), [((7, 5), True), ((8, 0), False)])
def test_a_gpu_without_bf16_is_pointed_to_fp16(monkeypatch, card, is_slow):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: card)
    assert ("fp16 is faster" in "".join(bf16_notes("cuda"))) == is_slow
    assert bf16_notes("cpu") == []


@pytest.fixture
def a_mac(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)


@pytest.mark.parametrize("command", ["train --offload .", "compare --ladder"])
def test_on_an_apple_gpu_offload_is_refused_before_the_run_starts(a_mac, minitrain, command):
    result = minitrain(f"{command} --device mps")
    assert result.status != 0 and "use --device cpu for --offload" in result.err
    assert not Path("runs").exists()


@pytest.mark.parametrize("device", ["cpu", "mps"])
def test_offload_is_suggested_only_where_it_works(a_mac, monkeypatch, device):
    monkeypatch.setattr(fit, "machine_memory", lambda: 10**9)
    large = TrainConfig(layers=12, width=1024, device=device)
    with pytest.raises(UserError, match="needs at least") as too_large:
        fit.check_fit(resolve(large))
    with pytest.raises(UserError, match="nothing fits") as nothing_fits:
        choose(replace(large, max_memory="1GB"))
    for refusal in too_large, nothing_fits:
        assert ("--offload" in str(refusal.value)) == (device == "cpu")


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has its own counter")
@pytest.mark.parametrize(
    ("platform", "status", "peak"),
    [
        ("linux", "VmHWM:\t   300 kB\nVmRSS:\t   200 kB\n", 300 * 1024),
        ("linux", "VmSize:\t900 kB\nVmRSS:\t200 kB\n", 500 * 1024),  # as gVisor writes it
        ("linux", None, 500 * 1024),
        ("darwin", None, 500),
    ],
)
def test_the_peak_of_memory_is_known_whatever_proc_holds(monkeypatch, platform, status, peak):
    if status:
        Path("status").write_text(status)
    monkeypatch.setattr(machine, "STATUS", Path("status"))
    monkeypatch.setattr(machine, "sys", SimpleNamespace(platform=platform))
    monkeypatch.setattr("resource.getrusage", lambda _: SimpleNamespace(ru_maxrss=500))
    assert machine.peak_memory("cpu") == peak


@pytest.mark.parametrize(("refusals", "text"), [(3, "new"), (10**6, "old")])
def test_on_windows_a_rename_waits_for_a_program_that_holds_the_file(monkeypatch, refusals, text):
    Path("file").write_text("old")
    replace, tries = Path.replace, iter(range(10**6))

    def held_open(old, new):
        if next(tries) < refusals:
            raise PermissionError("the file is being used by another process")
        return replace(old, new)

    monkeypatch.setattr(Path, "replace", held_open)
    monkeypatch.setattr(files, "PAUSES", [0] * 5)
    if text == "new":
        files.write_text(Path("file"), "new")
    else:
        with pytest.raises(PermissionError):
            files.write_text(Path("file"), "new")
    assert Path("file").read_text() == text


def test_where_file_names_ignore_case_the_class_llama_is_not_taken_for_its_module(monkeypatch):
    is_file = Path.is_file
    monkeypatch.setattr(Path, "is_file", lambda path: is_file(path.with_name(path.name.lower())))
    assert minitrain.__getattr__("Llama") is minitrain.__getattr__("llama").Llama


def test_a_process_whose_environment_macos_will_not_give_is_not_ours(monkeypatch):
    def refuse(_):
        raise SystemError("<built-in function proc_environ> returned a result with an error set")

    monkeypatch.setattr(psutil.Process, "environ", refuse)
    assert processes._has_mark(psutil.Process(), "mark") is False


@pytest.mark.parametrize(
    ("on_offer", "taken"),
    [
        (["2.11.0", "2.13.0", "2.14.0"], "2.13.0"),
        (["2.2.2", "2.11.0"], "2.11.0"),
        (["2.2.2"], None),
    ],
)
def test_the_installer_takes_the_pin_or_a_supported_torch_or_leaves_nothing(on_offer, taken):
    script = f"""
import sys
from packaging.requirements import Requirement
sys.path.insert(0, {str(ROOT)!r})
import install

def pip_installs(python, *arguments):
    if "--editable" in arguments:
        print("pinned:", "--constraint" in arguments)
        return True
    versions = list(Requirement(arguments[-1]).specifier.filter({on_offer}))
    print("took", versions[-1:])
    return bool(versions)

install.pip_installs = pip_installs
class Made:
    returncode = 0
    run = lambda command: install.Path(command[-1]).mkdir() or Made
install.subprocess = Made
sys.exit(install.main())
"""
    Path("script.py").write_text(script)
    result = run_python("script.py", "--venv", "env", check=False)
    assert (result.returncode, Path("env").exists()) == ((0, True) if taken else (1, False))
    if taken:
        assert f"took ['{taken}']" in result.stdout
        assert f"pinned: {taken == '2.13.0'}" in result.stdout
    else:
        assert "found no torch>=2.11" in result.stderr and len(result.stderr.splitlines()) == 1


@pytest.mark.parametrize("on_colab", [False, True])
def test_a_notebooks_first_cell_sets_up_colab_once_and_does_nothing_elsewhere(
    monkeypatch, on_colab
):
    commands, start = [], Path.cwd()

    def run(command, check):
        commands.append(command)
        Path("minitrain/minitrain").mkdir(parents=True, exist_ok=True)
        Path("minitrain/notebooks").mkdir(exist_ok=True)

    monkeypatch.setattr("subprocess.run", run)
    monkeypatch.setattr("builtins.input", lambda _: "the address")
    monkeypatch.setattr(sys, "path", list(sys.path))
    if on_colab:
        monkeypatch.setitem(sys.modules, "google.colab", SimpleNamespace())
    for _ in range(2):
        runpy.run_path(str(ROOT / "book/colab_cell.py"))
    if on_colab:
        clone, install = commands
        assert clone[:2] == ["git", "clone"] and install[:3] == [sys.executable, "-m", "pip"]
        assert Path.cwd() == start / "minitrain/notebooks"
        assert sys.path[0] == str(start / "minitrain")
    else:
        assert (commands, Path.cwd()) == ([], start)
