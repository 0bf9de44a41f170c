\ir old_calls.sql
\ir sweep.sql
\ir redaction.sql
\ir levels.sql
\ir grants.sql
\ir upgrades.sql
\ir health.sql
\ir gauges.sql
