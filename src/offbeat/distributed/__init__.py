"""Ray workers wrap the same sampler and learner as one process, and are driven by the same loop.

The driver, which is the process that the user starts, keeps the data, the rewards and the run folder. Workers
are sent all that they need, so they share no folder with it.
"""
