"""The models that a study evaluates: trained flows with their specs and checkpoints, and external models."""
