"""Logging of stored results to MLflow."""
