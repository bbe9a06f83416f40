"""The grader's own code in the process that runs a task's tests.

There the name `minitrain` is the learner's package, which may be broken, or of another release.
So this folder is imported by itself, as `testbed`, and imports nothing from around it.
"""

from pathlib import Path

# The first lines of that process.
IMPORT_TESTBED = f"""
import sys
sys.path.append({str(Path(__file__).parents[1])!r})
import testbed
sys.path.pop()
"""
