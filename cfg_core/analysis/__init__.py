"""Statistical analysis of scores: interpolated curves, the ranking test and the verdict.

The data flows through the modules in this order:

1. `study_results` and `tables` load a table of cells. A cell holds the scores of one variant at one seed and one w.
2. `ranking_inputs` combines the cells with the constrained objective of `objective`.
3. `variant_result` interpolates each variant's curves over w and finds its constrained optimum.
4. `ranking` sorts the variants and tests each against the best, with the margins of `margins` and `grid_error`.
5. `recommendation` selects w, `tie_break` estimates the data that would resolve ties, and `verdict` reports both.

`analysis.Analysis` is the entry point.
"""
