\ir schemas.sql
\ir errors.sql
\ir clock.sql
\ir arguments.sql
\ir batches.sql
\ir settings.sql
\ir append_only.sql
\ir access.sql
