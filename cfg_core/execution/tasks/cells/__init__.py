"""The evaluation tasks, one per model type. Each computes a cell: the scores of one model at one guidance weight."""
