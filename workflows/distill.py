#!/usr/bin/env python3
"""Distill the verdict's model to a few steps: distill.py [STUDY] [key=value ...]"""

from _checkout import run_command

if __name__ == "__main__":
    run_command("distill")
