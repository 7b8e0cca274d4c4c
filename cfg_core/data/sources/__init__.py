"""Readers for each supported data format."""
