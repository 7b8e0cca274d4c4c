"""Development tools that build the manual."""
