\ir locks.sql
\ir deductions.sql
\ir run.sql
