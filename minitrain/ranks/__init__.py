"""Starting ranks: as processes, or simulated in this one, where they can be watched."""
