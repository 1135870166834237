"""Arrays, options, threads and frameworks: what knows nothing of masks."""
