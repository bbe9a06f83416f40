"""Starting ranks: as processes, or simulated inside this one.

launch.py           `launch` and `Ranks`, which start a process for each rank
worker.py           what each of those processes runs
forks.py            starting a process quickly, for the tests and the course

simulation.py       `simulate`, and its error messages
scheduler.py        each simulated rank is a thread, and they take turns
process_group.py    what each call of `torch.distributed` means
exchange.py         matching one rank's call with the others'
memory_checks.py    catching a use of a tensor that is freed, in flight or another rank's
trace.py            the table of what the ranks sent

stacks.py           finding the user's own lines in a stack, for both kinds of rank
"""
