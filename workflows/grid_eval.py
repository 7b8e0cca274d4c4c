#!/usr/bin/env python3
"""Sample and score trained models at each w: grid_eval.py [STUDY] [key=value ...]"""

from _checkout import run_command

if __name__ == "__main__":
    run_command("evaluate")
