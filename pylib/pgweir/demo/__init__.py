"""`pgweir demo`: a small marketplace under a burst. Every figure is read back from the tables."""
