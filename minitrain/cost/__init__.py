"""The model of memory and time, which chapter 12 derives.

`job.py` describes a run. `activations.py`, `memory.py` and `speed.py` work out what it takes, and
`search.py` looks for the best way to do it. The trainer's `--max-memory` and `--activation-budget`,
its refusal of a run that is too large, and `minitrain plan` all rest on them.
"""
