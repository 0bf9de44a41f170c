-- Spreads the credit and limit tables.

-- Both tables stay empty. A query on `routes` goes to its key's node, and every distributed table
-- is colocated with it. A write to `watch_jobs` goes to the coordinator.
create table if not exists weir_node.routes (key text collate "C" primary key);
create table if not exists weir_node.watch_jobs (job text, args jsonb);

-- The tables that leave the coordinator, in the order that calls lock them. One with no column to
-- be spread by is copied to every node.
create or replace view weir_node.spread_tables as
select ('weir_private.' || t.name)::regclass as relation, t.place, a.attname::text as spread_by
from unnest(array[
  'ticket', 'credit_owners', 'rate_buckets', 'lease_keys', 'lease_holders', 'breakers',
  'credit_entries',
  'credit_subtotals', 'credit_requests', 'credit_owner_settings', 'credit_grants', 'credit_draws',
  'credit_holds', 'credit_pins', 'credit_allowances', 'credit_budgets', 'credit_watches',
  'budget_watches', 'usage_reports', 'unpaid_usage', 'late_entries', 'unused_credit',
  'revived_credit', 'scheduled_credits', 'allowance_watches', 'subscriptions',
  'subscription_changes', 'planned_budgets', 'cleared_budgets', 'credit_defaults',
  'credit_currencies', 'credit_books', 'plans', 'plan_limits'
]) with ordinality as t (name, place)
left join pg_attribute as a
  on
    a.attrelid = ('weir_private.' || t.name)::regclass
    and case t.name
      when 'ticket' then a.attname = 'ticket_id' else a.attname in ('owner', 'key')
    end;

-- Citus leaves the rows that it has copied on the coordinator, where no redaction would reach them.
create or replace function weir_node.drop_local_rows(relation regclass) returns void
language plpgsql set "citus.enable_ddl_propagation" = off as $$
begin
  execute format('alter table %s disable trigger user', relation);
  perform truncate_local_data_after_distributing_table(relation);
  execute format('alter table %s enable trigger user', relation);
end
$$;

-- Calls queue behind a lock that is asked for, so each try is short, and gives all its locks back
-- if it fails. The tries last about ten seconds in all.
create or replace function weir_node.lock_tables(relations regclass[]) returns void
language plpgsql set lock_timeout = 0 as $$
declare
  v_wait_ms integer;
begin
  foreach v_wait_ms in array '{50, 100, 200, 400, 800, 1600, 3200}'::integer[] loop
    begin
      perform set_config('lock_timeout', v_wait_ms::text, true);
      execute 'lock table ' || array_to_string(relations, ', ');
      return;
    exception when lock_not_available or deadlock_detected then
      exit when v_wait_ms = 3200;
      perform pg_sleep(v_wait_ms / 1000.0);
    end;
  end loop;
  perform weir_private.fail(
    '55P03', 'lock_timeout', 'another transaction keeps pgweir''s tables in use; try again later');
end
$$;

-- Moves the tables that are still local, with their rows. Calls wait until it commits.
create or replace function weir_node.spread() returns void
language plpgsql set "citus.enable_unsafe_triggers" = on as $$  -- for the append-only triggers
declare
  v_local weir_node.spread_tables[] := array(
    select t from weir_node.spread_tables t
    where not weir_node.is_in_citus(t.relation) order by t.place);
  v_table weir_node.spread_tables;
begin
  if cardinality(v_local) > 0 then
    perform weir_node.lock_tables(array(select relation from unnest(v_local)));
  end if;
  if not weir_node.is_in_citus('weir_node.routes') then
    perform weir_node.rename_planned_keys(to_near => true);
    perform create_distributed_table('weir_node.routes', 'key', colocate_with => 'none');
    perform citus_add_local_table_to_metadata('weir_node.watch_jobs');
  end if;

  foreach v_table in array v_local loop
    if v_table.spread_by is null then
      perform create_reference_table(v_table.relation);
    else
      perform create_distributed_table(
        v_table.relation, v_table.spread_by, colocate_with => 'weir_node.routes');
    end if;
    perform weir_node.drop_local_rows(v_table.relation);
  end loop;
end
$$;
