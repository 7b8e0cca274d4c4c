"""The Ray backend, which trains with Ray Tune and Ray Train, and runs all other tasks as Ray tasks or on GPU actors.

`backend.run_on_ray` is the entry point, and `trainer.launch_ray_train` launches Ray Train.
"""
