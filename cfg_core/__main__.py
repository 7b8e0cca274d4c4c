"""The entry point of `python -m cfg_core`."""

from cfg_core.cli.app import main

main()
