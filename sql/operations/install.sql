\ir sweep.sql
\ir levels.sql
\ir grants.sql
