"""The task types, one per module. Each task writes files whose names are digests of its inputs."""
