"""The program behind `minitrain train`: the techniques, put together in one loop.

Read it in this order: config.py has the settings, start.py finds the data and the weights, loop.py
takes the steps, and learner.py is one step. The other files are what those four call.
"""
