"""Settling what each submission is graded on: by which release, and on which of its tasks."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from minitrain.course.catalogue import Task, choose
from minitrain.course.packing import read_packed
from minitrain.course.private import read_private_tests
from minitrain.course.releases import History, Release, blob_id
from minitrain.course.submissions import Upload, set_by
from minitrain.course.tree import Tree, reference_tree, with_blanks
from minitrain.errors import UserError


@dataclass(frozen=True)
class Wishes:
    """The instructor's flags."""

    chapters: str | None = None
    tasks: Sequence[str] = ()
    release: str | None = None
    private: Path | None = None


@dataclass(eq=False)
class Assignment:
    release: Release
    tasks: list[Task]
    private_tests: Tree

    @cached_property
    def reference(self) -> Tree:
        return reference_tree(self.release.root, self.tasks)

    def as_handed_out(self, upload: Upload) -> Tree:
        """Return the package as the student got it, which may be with other tasks than these."""
        names = set[str]().union(*upload.workspaces.values())
        were_set = [task for task in self.release.tasks if task.name in names]
        return with_blanks(self.reference, were_set or self.tasks)


def assign(
    history: History, roster: dict[str, list[Path]], uploads: dict[str, Upload], wishes: Wishes
) -> tuple[Assignment, dict[str, Assignment | UserError]]:
    """Return the class's usual assignment, and each student's own or why it cannot be had."""
    claims: dict[str, Release | UserError | None] = dict.fromkeys(roster)
    if wishes.release is None:
        claims = {
            name: _release_of(history, roster[name], uploads[name], wishes) for name in roster
        }
    found = Counter(claim for claim in claims.values() if isinstance(claim, Release))
    lost = [claim for claim in claims.values() if isinstance(claim, UserError)]
    if len(lost) > len(roster) / 2:  # and so not just the work of a student who has edited it
        raise lost[0]
    given = history.named(wishes.release)
    usual = found.most_common(1)[0][0] if found else given
    releases = list(dict.fromkeys([usual, *found]))

    is_chosen = wishes.chapters is not None or bool(wishes.tasks)
    were_set = set() if is_chosen else _agreed_tasks(uploads)
    known = [task for release in [history.present, *releases] for task in release.tasks]
    private_tests, assignments = read_private_tests(wishes.private, known), {}
    for release in releases:
        tasks = choose(release.tasks, wishes.chapters, wishes.tasks)
        tasks = [task for task in tasks if task.name in were_set] or tasks
        assignments[release] = Assignment(release, tasks, private_tests)
    return assignments[usual], {
        name: claim if isinstance(claim, UserError) else assignments[claim or usual]
        for name, claim in claims.items()
    }


def _release_of(
    history: History, paths: list[Path], upload: Upload, wishes: Wishes
) -> Release | UserError | None:
    """Go by the workspace that sets what is graded. Last week's may have come along with it."""
    lost = None
    for folder, manifest in upload.manifests.items():
        try:
            release = history.of_workspace(manifest, partial(_contents, paths, str(folder)))
        except UserError as error:
            lost = error
        except (KeyError, TypeError, AttributeError, ValueError):
            upload.damaged.append(f"The workspace {folder} does not say which release it is from.")
        else:
            with suppress(UserError):  # its release does not even have those tasks
                asked = choose(release.tasks, wishes.chapters, wishes.tasks)
                if any(task.name in set_by(manifest) for task in asked):
                    return release
    return lost


def _contents(paths: list[Path], folder: str) -> set[str]:
    found, _ = read_packed(paths, lambda name: name.endswith(".py"))
    return {blob_id(found[place]) for place in found if place.is_relative_to(folder)}


def _agreed_tasks(uploads: dict[str, Upload]) -> set[str]:
    """Students can edit what their workspaces say, so it is believed only if all say the same."""
    claims = [(name, frozenset(x)) for name in uploads for x in uploads[name].workspaces.values()]
    counts = Counter(tasks for _, tasks in claims).most_common()
    if len(counts) > 1:
        name, odd = next(claim for claim in claims if claim[1] == counts[-1][0])
        names = ", ".join(sorted(map(str, odd)))
        raise UserError(
            f"the workspaces set different tasks. For one, {name} has {names}: "
            "choose with --chapters or --tasks"
        )
    return set(counts[0][0]) if counts else set()
