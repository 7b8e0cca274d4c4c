"""Helpers that every other package may import: paths, caches, devices, hashing and the Hugging Face hub."""
