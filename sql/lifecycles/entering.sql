-- While the pipeline moves a subject into a state that has quotas, a setting of the transaction
-- names that entry. It is about what the table's own triggers and hooks do meanwhile, and only they
-- run between its being set and being read. So a caller that sets it gains nothing.

create function weir_private.entry_name(lifecycle text, subject text, state text) returns text
language sql stable
return array[lifecycle, subject, state]::text;

create function weir_private.set_entering(entries text) returns text
language sql
return set_config('pgweir.entering', entries, true);

-- Adds an entry to the setting, and returns what finish must put back.
create function weir_private.mark_entering(lifecycle text, subject text, state text) returns text
language plpgsql as $$
declare
  v_outer text := coalesce(current_setting('pgweir.entering', true), '');
begin
  state := weir_private.set_entering(v_outer || weir_private.entry_name(lifecycle, subject, state));
  return v_outer;
end
$$;

-- Notes that a quota is being counted during an entry. The entering row may not be written yet, and
-- so be missing from that count, so finish must count its scopes again.
create function weir_private.mark_recount() returns text
language sql
return weir_private.set_entering(current_setting('pgweir.entering') || '!');

create function weir_private.needs_recount() returns boolean
language sql stable
return right(current_setting('pgweir.entering'), 1) = '!';

-- Raises WR105 if the pipeline is just now moving one of these subjects into the quota's state.
create function weir_private.reject_scope_change(quota weir_private.quota, subjects text[])
returns void language sql as $$
  select weir_private.fail(
    'WR105', 'quota_scope_changed',
    format('the move into state %s also changed the scope of quota %s; change it separately',
           weir_private.quoted(quota.state), weir_private.quoted(quota.name)),
    jsonb_build_object('quota', quota.name, 'columns', quota.scope))
  from unnest(subjects) subject
  where strpos(current_setting('pgweir.entering', true),
               weir_private.entry_name(quota.lifecycle, subject, quota.state)) > 0
$$;
