-- The hand-written part of the unreleased migration that runs once the new code is in place.

do $$ begin perform weir_private.recompile_lifecycles(); end $$;

\ir retired.sql
\ir waiting_calls.sql

do $$ begin perform weir_private.reset_access(); end $$;
