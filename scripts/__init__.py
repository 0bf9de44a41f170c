"""Tools for working on pgweir itself."""
