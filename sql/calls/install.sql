\ir locks.sql
\ir run.sql
