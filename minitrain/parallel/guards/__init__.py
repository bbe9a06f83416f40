"""What gives ordinary PyTorch habits their plain result under the wrappers, or a clear error.

None of it is needed to understand data parallelism or ZeRO.
The book's docs/engine.md has a map.
"""
