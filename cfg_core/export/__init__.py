"""Export of a study's model, with its guidance, solver and codec, as a program that runs without cfg-core."""
