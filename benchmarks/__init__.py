"""Benchmarks of cfg-core against plain scripts on flow_matching and torchmetrics. See docs/performance.md."""
