"""Produces reports in batch: papermill executes each notebook under a supervisor, here or on a cluster."""
