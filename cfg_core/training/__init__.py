"""The training loop, with its batches, optimizers and weight averaging."""
