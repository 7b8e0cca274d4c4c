#!/usr/bin/env python3
"""Train, evaluate, log and report: sweep.py [STUDY] [key=value ...]"""

from _checkout import run_command

if __name__ == "__main__":
    run_command("sweep")
