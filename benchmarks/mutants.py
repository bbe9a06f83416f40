"""Make small changes to the tasks' reference solutions, and list those that no graded test notices.

    pip install mutmut==3.10.0
    python benchmarks/mutants.py --chapters 4,6

A survivor needs a test, or else an entry in its chapter's `tests/*/survivors.toml` that says why it
solves the task all the same. The exit status is 1 if one has neither. Mutants that were caught are
remembered in `build/`, so a second run tries only the rest: delete that file after removing a test.
"""

import argparse
import tomllib
from collections import Counter
from dataclasses import dataclass
from functools import partial

import libcst as cst
import libcst.matchers as m
from libcst.metadata import MetadataWrapper, PositionProvider
from mutmut.mutation.mutators import mutation_operators

from minitrain.course.catalogue import Task, choose, find_clone, load_tasks
from minitrain.course.processes import in_parallel
from minitrain.course.runner import Settings, run_in_copy
from minitrain.course.tree import find_definition, first_line, reference_tree, source_of

CLONE = find_clone()
CAUGHT = CLONE / "build" / "caught_mutants.txt"
# mutmut's other kinds reword messages, or put in a None that crashes at once.
KINDS = {"number", "name", "assignment.augmented", "operator.unary", "operator", "keyword"}
KINDS |= {"if_expression"}
CONVERSIONS = {"clone", "detach", "contiguous", "to", "float", "double", "abs", "clamp", "clamp_"}
NO_SHRINKING = b"""
from hypothesis import Phase, settings
settings.register_profile("quick", settings(), phases=[Phase.explicit, Phase.generate])
settings.load_profile("quick")
"""


def omissions(node):
    """What people forget, and mutmut does not try: a line, a guard, an option, a conversion."""
    if m.matches(node, m.Expr(m.Call()) | m.Del() | m.Assign([m.AssignTarget(~m.Name())])):
        yield cst.Pass()
    elif isinstance(node, cst.If):
        yield from (node.with_changes(test=cst.Name(always)) for always in ("True", "False"))
    elif m.matches(node, m.Call(m.Attribute(attr=m.Name("no_grad")))):
        yield cst.parse_expression("torch.enable_grad()")
    elif isinstance(node, cst.Call):
        if isinstance(node.func, cst.Attribute) and node.func.attr.value in CONVERSIONS:
            yield node.func.value
        for option in (arg for arg in node.args if arg.keyword and arg.keyword.value != "strict"):
            yield node.with_changes(args=[arg for arg in node.args if arg is not option])


class Changes(cst.CSTVisitor):
    """Collects (node, replacement) in some lines, but not in signatures and error messages."""

    METADATA_DEPENDENCIES = (PositionProvider,)

    def __init__(self, lines):
        self.lines, self.found = lines, []

    def on_visit(self, node):
        if m.matches(node, m.Annotation() | m.Parameters() | m.Raise() | m.Arg(keyword=STRICT)):
            return False
        if (line := self.get_metadata(PositionProvider, node).start.line) in self.lines:
            changes = list(omissions(node))
            for kind, name, operator in mutation_operators:
                changes += operator(node) if name in KINDS and isinstance(node, kind) else []
            self.found += [(line, node, change) for change in changes]
        return True


STRICT = m.Name("strict")


class WholeCapstone(Task):
    @property
    def selection(self):
        return self.tests


@dataclass
class Mutant:
    name: str  # such as "update: if count >= limit: -> if count > limit:"
    line: int
    source: str
    tasks: list[Task]


def mutants_of(task, source):
    if task.is_capstone:
        title, lines = task.file.rpartition("/")[2], range(source.count("\n") + 1)
        chapters = {t.folder: t for t in load_tasks(CLONE) if t.file == task.file}
        tasks = [WholeCapstone(**vars(stage)) for stage in chapters.values()]
    else:
        nodes = [find_definition(source, name) for name in task.blanks + task.helpers]
        # A blank keeps its decorators.
        starts = [node.lineno for node in nodes[: len(task.blanks)]]
        starts += map(first_line, nodes[len(task.blanks) :])
        spans = [range(a, node.end_lineno + 1) for a, node in zip(starts, nodes, strict=True)]
        title, lines, tasks = task.name, set().union(*spans), [task]
    wrapper, changes, seen = MetadataWrapper(cst.parse_module(source)), Changes(lines), Counter()
    wrapper.visit(changes)
    for line, node, change in changes.found:
        changed = wrapper.module.deep_replace(node, change).code
        pairs = zip(source.splitlines(), changed.splitlines(), strict=False)
        before, after = (x.split("  #")[0].strip() for x in next(p for p in pairs if p[0] != p[1]))
        name = f"{title}: {before} -> {after}"
        seen[name] += 1
        yield Mutant(name + f" ({seen[name]})" * (seen[name] > 1), line, changed, tasks)


def is_caught(mutant, reference, settings):
    tree = reference | {mutant.tasks[0].file: mutant.source.encode()}
    return any(not run_in_copy(tree, task, settings).passed for task in mutant.tasks)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--chapters")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--only", default="", help="try the mutants with this in their names")
    flags = parser.parse_args()

    every_task = load_tasks(CLONE)
    reference = reference_tree(CLONE, every_task)
    reference["tests/conftest.py"] += NO_SHRINKING
    first_stages = {task.file: task for task in every_task[::-1] if task.is_capstone}.values()
    tasks = choose(every_task, flags.chapters)
    tasks = [task for task in tasks if not task.is_capstone or task in first_stages]
    mutants = [x for task in tasks for x in mutants_of(task, source_of(reference, task.file))]
    mutants = [mutant for mutant in mutants if flags.only in mutant.name]

    if not (outcome := run_in_copy(reference, tasks[0], Settings())).passed:
        raise SystemExit(
            f"the reference fails, so every mutant would seem caught: {outcome.detail}"
        )

    excused = set()
    for path in CLONE.glob("tests/*/survivors.toml"):
        for entry in tomllib.loads(path.read_text(encoding="utf-8"))["equivalent"]:
            excused.update(entry["mutants"])
    CAUGHT.parent.mkdir(exist_ok=True)
    with CAUGHT.open("a+", encoding="utf-8") as log:
        log.seek(0)
        caught = set(log.read().splitlines())
        untried = [mutant for mutant in mutants if mutant.name not in caught | excused]
        settings = Settings(time_limit=60)
        work = [partial(is_caught, mutant, reference, settings) for mutant in untried]
        print(f"{len(mutants)} mutants, {len(untried)} to try", flush=True)
        with in_parallel(work, flags.jobs) as verdicts:
            for mutant, verdict in zip(untried, verdicts, strict=True):
                if verdict:
                    caught.add(mutant.name)
                    print(mutant.name, file=log, flush=True)
                else:
                    print(f"{mutant.tasks[0].file}:{mutant.line}  {mutant.name}", flush=True)
    names = {mutant.name for mutant in mutants}
    left = names - caught - excused
    equivalent = names & (excused - caught)
    print(f"{len(names & caught)} caught, {len(equivalent)} equivalent, {len(left)} left")
    return bool(left)


if __name__ == "__main__":
    raise SystemExit(main())
