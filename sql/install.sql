-- The whole schema. Each subject depends only on those above it.
\ir core/install.sql
\ir limits/install.sql
\ir jobs/install.sql
\ir credits/install.sql
\ir admission/install.sql
\ir calls/install.sql
\ir lifecycles/install.sql
\ir plans/install.sql
\ir operations/install.sql

-- Starts from no grants at all, whatever default privileges the installing role has.
do $$ begin perform weir_private.revoke_all_access(); end $$;
