\ir tables.sql
\ir rate_window.sql
\ir rate_limits.sql
\ir rate_limit_sets.sql
\ir rate_limit_batches.sql
\ir leases.sql
\ir breakers.sql
\ir sweep.sql
