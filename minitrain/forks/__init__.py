"""Starting a Python in milliseconds, as a copy of one that has imported torch already."""
