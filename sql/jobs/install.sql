\ir tables.sql
\ir enqueue.sql
\ir gates.sql
\ir finish.sql
\ir claim.sql
\ir operator.sql
\ir sweep.sql
