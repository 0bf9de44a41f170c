"""Works out from `sql/` what each function needs on Citus, and writes that code."""
