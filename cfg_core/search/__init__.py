"""A study's plan, and the strategies that extend it as results become available."""
