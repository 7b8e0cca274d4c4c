"""Presentation of results: the HTML report, the summaries, the result files and console output."""
