"""Training, prediction and audits on Dask arrays, whose rows stay on their workers."""
