\ir checks.sql
\ir define.sql
