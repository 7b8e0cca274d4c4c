"""The entry point that logged MLflow models import. They store this path, so the package cannot move."""
