-- Making and dropping the functions that belong to one lifecycle.

create function weir_private.generated_name(lifecycle weir_private.lifecycles, role text)
returns text language sql stable
return format('_weir_%s_%s', (lifecycle).number, role);

-- Triggers fire in the order of their names. Ours start with a "!", so that the user's own find
-- the row's state filled in and its record in order, whatever they are called.
create function weir_private.trigger_name(lifecycle weir_private.lifecycles, role text) returns text
language sql stable
return format('!weir_%s_%s', (lifecycle).number, role);

-- The roles of the functions that triggers may run.
create function weir_private.trigger_roles() returns setof text
language sql immutable as $$
  select unnest('{fit,record,family,quota_row,quota_insert,quota_update}'::text[])
$$;

-- Runs DDL on this server alone. Citus would send it to workers that lack the user's table.
create function weir_private.execute_here(statement text) returns void
language plpgsql as $$
declare
  v_propagation text := current_setting('citus.enable_ddl_propagation', true);
begin
  perform set_config('citus.enable_ddl_propagation', 'off', true);
  execute statement;
  perform set_config('citus.enable_ddl_propagation', v_propagation, true);
end
$$;

-- Makes a PL/pgSQL function that PUBLIC may not execute. `options` are its further clauses.
create function weir_private.generate_function(name text, parameters text, options text, body text)
returns void language sql as $$
  select weir_private.execute_here(format(
    'create or replace function weir_private.%1$I(%2$s) %3$s language plpgsql as %4$L; '
    'revoke all on function weir_private.%1$I from public', name, parameters, options, body))
$$;

-- Drops the lifecycle's functions, but for the roles in `keeping`. Their triggers go with them,
-- which unlike DROP TRIGGER needs no ownership of the table.
create function weir_private.drop_functions(lifecycle weir_private.lifecycles, keeping text[])
returns void language plpgsql set client_min_messages = warning as $$
declare
  v_role text;
begin
  for v_role in values ('read'), ('evaluate'), ('definition')
    union all select weir_private.trigger_roles()
  loop
    continue when v_role = any (keeping);
    execute format('drop function if exists weir_private.%I cascade',
                   weir_private.generated_name(lifecycle, v_role));
  end loop;
end
$$;
