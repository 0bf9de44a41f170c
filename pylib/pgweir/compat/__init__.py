"""The private names of other libraries that pgweir needs, in a module for each library.

Any release may change them, so these libraries have upper bounds in pyproject.toml.
"""
