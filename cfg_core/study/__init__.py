"""Orchestration of a study: planning, execution, and publication of its results."""
