"""Detecting the conventions and labels of an external model on real samples, and verifying declared ones."""
