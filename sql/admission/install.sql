\ir tables.sql
\ir requests.sql
\ir answers.sql
\ir locks.sql
\ir tickets.sql
\ir admit.sql
\ir costs.sql
\ir settle.sql
