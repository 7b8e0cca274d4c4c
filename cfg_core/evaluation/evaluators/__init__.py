"""Evaluators, which measure whether a sample matches its class, prompt or vector condition."""
