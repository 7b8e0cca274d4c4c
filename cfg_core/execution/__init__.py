"""Execution of a study's tasks: the task types, the scheduler and the backends."""
