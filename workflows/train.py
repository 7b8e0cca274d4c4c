#!/usr/bin/env python3
"""Train the study's models only: train.py [STUDY] [key=value ...]"""

from _checkout import run_command

if __name__ == "__main__":
    run_command("train")
