"""The figures of the report as PDF and PNG files, at the width of a column of a paper."""
