"""A metered web request, with pgweir and without. Nothing here imports the rest of `bench`, so
that it also runs on the package of the last release."""
