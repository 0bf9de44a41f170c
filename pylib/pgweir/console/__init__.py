"""The operators' pages, which `contrib.console` and the Django admin both serve."""
