\ir sweep.sql
\ir levels.sql
\ir grants.sql
\ir health.sql
