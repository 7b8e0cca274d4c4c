"""The command line: the Typer app, and one module for each command."""
