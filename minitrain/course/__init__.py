"""Exercises, hints, planted bugs and grading, all cut from the package's own code."""
