-- The two patterns of planner settings, as psql variables. An entry point ends its header with one.
-- noqa: disable=LT05

-- For lookups by key. A plan that was cached on an empty table would otherwise stay a scan.
\set by_key 'set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off set jit = off'

-- For reports, whose best plan depends on their arguments.
\set planned_afresh 'set plan_cache_mode = force_custom_plan set jit = off'
