\ir tables.sql
\ir requests.sql
\ir answers.sql
\ir tickets.sql
\ir admit.sql
\ir settle.sql
