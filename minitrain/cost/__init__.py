"""The model of what training costs, in memory and in time."""
