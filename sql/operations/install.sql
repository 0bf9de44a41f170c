\ir sweep.sql
\ir redaction.sql
\ir levels.sql
\ir grants.sql
\ir health.sql
\ir gauges.sql
