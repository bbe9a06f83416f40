"""Put the pages' graded tests into a wheel, so that `mt.check` needs no clone."""

from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class GradedTests(BuildHookInterface):
    def initialize(self, version, build_data):
        if version == "editable":  # the clone has them
            return
        root = Path(self.root)
        files = list(root.glob("tests/*.py"))
        for tests in root.glob("tests/*/test_capstone_*.py"):
            helpers = [path for path in tests.parent.glob("*.py") if path.name[:5] != "test_"]
            files += [tests, *helpers, *root.glob(f"chapters/{tests.parent.name}/tasks.toml")]
        for file in files:
            place = f"minitrain/course/graded/{file.relative_to(root).as_posix()}"
            build_data["force_include"][str(file)] = place
