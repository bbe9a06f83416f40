"""Shutting a process in, on Linux. It takes no privilege, and any step that fails raises.

*Namespaces* give the process a world of its own: a file system that has only the libraries and the
tree to be graded, a network that has only a loopback, and a list of processes that has only its
own. *Landlock* then says what it may do with those files, and forbids it to mount any others.
"""

import ctypes
import fcntl
import os
import resource
import signal
import site
import socket
import struct
import sys
from pathlib import Path

from landlock import FSAccess, Ruleset

SCRATCH_BYTES, SCRATCH_FILES = 512 << 20, 10_000  # all that it can write, which is kept in memory
SYSTEM = ["/lib", "/lib64", "/usr/lib", "/usr/lib64", "/usr/local/lib", "/etc/ld.so.cache"]
ANSWERS = ["minitrain", "python*/*-packages/minitrain"]  # where it may be among the libraries
PROCESSORS = "/sys/devices/system/cpu"  # torch chooses its kernels by these
DEVICES = ["/dev/null", "/dev/zero", "/dev/random", "/dev/urandom"]

# From Linux's headers.
NEW_MOUNTS, NEW_IPC, NEW_USERS, NEW_PIDS, NEW_NETWORK = 1 << 17, 1 << 27, 1 << 28, 1 << 29, 1 << 30
MS_BIND, MS_REC, MS_PRIVATE, MNT_DETACH = 1 << 12, 1 << 14, 1 << 18, 2
MOUNT_SETATTR, AT_FDCWD, AT_RECURSIVE, MOUNT_ATTR_RDONLY = 442, -100, 0x8000, 1
SIOCSIFFLAGS, IFF_UP = 0x8914, 1
PR_SET_PDEATHSIG, CAPABILITY_VERSION = 1, 0x20080522

_libc = ctypes.CDLL(None, use_errno=True)


def restart_read_only(arguments: list[str]) -> None:
    """Become a new Python, whose program is on a read-only mount. `confine` needs such a one.

    /proc/self/exe leads to the program as it was started, out of any confinement that came later.
    Its owner could `chmod` it that way, for which Landlock has no rule.
    """
    _enter_namespaces(NEW_MOUNTS)
    program = Path(sys.executable).resolve()
    _mount(program, program, flags=MS_BIND)
    _make_read_only(program)
    os.execv(sys.executable, [sys.executable, *arguments])


def confine(place: str) -> None:
    """Return in a confined process, which sees the current folder at `place`, and stands there."""
    _enter_namespaces(NEW_MOUNTS | NEW_IPC | NEW_PIDS | NEW_NETWORK)
    _go_on_in_a_child()  # it is process 1 of the new list, and when it ends, all in there end
    _call("prctl", PR_SET_PDEATHSIG, signal.SIGKILL)
    os.setsid()  # or a signal to the whole group would get out
    _change_root(place)
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    _go_on_in_a_child()  # process 1 ignores most signals, so it would not crash as others do
    _give_up_rights()


def _enter_namespaces(kinds: int) -> None:
    """In a namespace of users of its own, anybody may make the other kinds."""
    user, group = os.getuid(), os.getgid()
    _call("unshare", NEW_USERS | kinds)
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
    Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    _mount("none", Path("/"), flags=MS_REC | MS_PRIVATE)


def _go_on_in_a_child() -> None:
    """The parent stays behind, waits for the child and for any orphans, and ends with the child."""
    if child := os.fork():
        while (ended := os.wait())[0] != child:
            pass
        os._exit(ended[1] != 0)


def _change_root(place: str) -> None:
    """Build a file system on top of the current folder, and leave the machine's own for good."""
    root = Path.cwd()

    def inside(path: str | Path) -> Path:
        return root / Path(path).relative_to("/")

    _mount("tmpfs", root, "tmpfs")
    _mount(".", inside(place), flags=MS_BIND)  # "." is still the folder underneath
    _mount("proc", inside("/proc"), "proc")
    limits = f"size={SCRATCH_BYTES},nr_inodes={SCRATCH_FILES}"
    _mount("tmpfs", inside("/tmp"), "tmpfs", options=limits)
    for path in (needed := _needed_paths()):
        if not inside(path).exists():
            _mount(path, inside(path), flags=MS_BIND | MS_REC)
            _make_read_only(inside(path))
    for answers in {each for path in needed for pattern in ANSWERS for each in path.glob(pattern)}:
        _mount("tmpfs", inside(answers), "tmpfs")  # an empty folder on top
        _make_read_only(inside(answers))
    if not (python := inside(sys.executable)).exists():
        python.parent.mkdir(parents=True, exist_ok=True)
        python.symlink_to(Path(sys.executable).resolve())
    inside("/dev/shm").symlink_to("/tmp")
    inside("/etc").mkdir(exist_ok=True)
    inside("/etc/hosts").write_text(f"127.0.0.1 localhost {socket.gethostname()}\n")
    for folder in ("/", "/proc", place):
        _make_read_only(inside(folder), with_mounts_below=False)

    os.chdir(root)
    _call("pivot_root", b".", b".")
    _call("umount2", b".", MNT_DETACH)  # the old root, which that has put on top of the new
    os.chdir(place)


def _needed_paths() -> list[Path]:
    """Name no whole prefix, such as /usr or a virtual environment: a clone may be in there."""
    paths = [Path(name) for name in (*SYSTEM, PROCESSORS, *DEVICES)]
    for prefix in (sys.prefix, sys.base_prefix):
        paths += [Path(prefix, name) for name in ("lib", sys.platlibdir, "pyvenv.cfg")]
    paths += map(Path, site.getsitepackages())
    paths += [Path(entry) for entry in sys.path if entry.endswith("-packages")]
    paths = [path for path in paths if path.exists()]
    return sorted({*paths, *map(Path.resolve, [*paths, Path(sys.executable)])})  # parents first


def _give_up_rights() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    _call("capset", struct.pack("Ii", CAPABILITY_VERSION, 0), bytes(24))  # none, even for root
    ctypes.set_errno(0)  # the library would take an earlier error for its own
    rules = Ruleset()
    rules.allow("/", rules=FSAccess.READ_FILE | FSAccess.READ_DIR | FSAccess.EXECUTE)
    rules.allow(*DEVICES, rules=FSAccess.all_file())
    rules.allow("/tmp")
    rules.apply()


def _mount(
    source: str | Path, target: Path, kind: str = "", flags: int = 0, options: str = ""
) -> None:
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        (target.mkdir if kind or os.path.isdir(source) else target.touch)()
    names = map(os.fsencode, (source, target, kind))
    _call("mount", *names, ctypes.c_ulong(flags), options.encode())


def _make_read_only(mount: Path, with_mounts_below: bool = True) -> None:
    change = struct.pack("4Q", MOUNT_ATTR_RDONLY, 0, 0, 0)
    flags, size = AT_RECURSIVE * with_mounts_below, ctypes.c_size_t(len(change))
    _call("syscall", MOUNT_SETATTR, AT_FDCWD, bytes(mount), flags, change, size)


def _call(name: str, *arguments: object) -> None:
    if _libc[name](*arguments) == -1:
        raise OSError(f"{name}: {os.strerror(ctypes.get_errno())}")


if __name__ == "__main__":
    restart_read_only(sys.argv[1:])
