"""Other libraries, each set up as its docs advise."""
