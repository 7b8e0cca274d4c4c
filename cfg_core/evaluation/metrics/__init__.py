"""The metrics of `registry.METRICS`, which studies and `cfg-core score` both compute."""
