"""The backends, which run the tasks of a scheduler in the calling process or on Ray."""
