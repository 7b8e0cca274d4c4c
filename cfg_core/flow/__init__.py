"""Conditional flow matching: noise schedules, the training loss, guidance methods and solvers.

Notation used throughout the package:

    t       Time, from 0 (pure noise) to 1 (data).
    z, ε    A clean sample and standard normal noise. ẑ and ε̂ are the model's estimates of them.
    x       The noisy sample, x = α(t) z + β(t) ε. α̇ and β̇ are time derivatives.
    u       A velocity dx/dt. u(x|y) is conditioned on the label y, and u(x|∅) on the null label.
    w       The guidance weight: 0 is unconditional, 1 is conditional without guidance, and above 1 is guided.
    N       The batch size. A batch of samples has shape (N, *shape), such as (N, C, H, W).
"""
