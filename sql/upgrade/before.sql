-- The hand-written part of the unreleased migration that runs before any code changes: it takes the
-- locks, and brings the tables from the last released format to what sql/ has.
\ir locks.sql

-- What cannot change in place waits here until the new code has taken over.
create schema weir_retired;

\ir core.sql
\ir credits.sql
\ir limits.sql
\ir jobs.sql
\ir periodic.sql
\ir lifecycles.sql
