"""Data sources, split detection, and the cache of decoded datasets."""
