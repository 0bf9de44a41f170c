\ir levels.sql
\ir grants.sql
