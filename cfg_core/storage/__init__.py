"""The output directory of a study: its files, its manifest and its lock."""
