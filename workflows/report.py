#!/usr/bin/env python3
"""Rebuild the report and the verdict: report.py [DIRECTORY ... | TABLE.csv]"""

from _checkout import run_command

if __name__ == "__main__":
    run_command("report")
