"""The HTML report: a single page with its figures and samples."""
