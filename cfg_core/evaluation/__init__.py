"""Evaluation of samples: feature spaces, condition evaluators, references and metrics."""
