-- The functions that touch one row of a user's table. Each has a generated section, with static SQL
-- for every attached lifecycle, so that its plans are cached. That SQL binds to a table only when
-- it runs: dropping or altering one table takes nothing of ours with it, and stops no other.
--
-- lock_subject and write_subject run as the caller, under the caller's search_path and planner
-- settings. So they qualify every name and operator, and cannot name anything in weir_private.

-- Finds the subject's row, as far as the caller may see it, and locks it if asked to.
create function weir_private.lock_subject(
  lifecycle text, subject text, locks boolean, out seen weir_private.subject
) language plpgsql as $$
#variable_conflict use_variable
declare
  v_key pg_catalog.text := subject;
begin
  -- ======================== Generated from here on: lock_subject =======================
  -- ======================== Generated up to here: lock_subject =========================
  seen.lifecycle := lifecycle;
  seen.subject := subject;
  seen.is_locked := locks;
end
$$;

-- Makes the decision's move, if it has one: updates the row, and then runs the hooks.
create function weir_private.write_subject(
  decision weir_private.decision, out outcome weir_private.outcome
) language plpgsql as $$
#variable_conflict use_variable
declare
  v_hook record;
begin
  outcome.decision := decision;
  if (decision.effects).update_sql is not null then
    execute (decision.effects).update_sql into outcome.written_state
    using decision.subject, decision.to_state, (decision.effects).changes;
  -- ======================== Generated from here on: write_subject ======================
  -- ======================== Generated up to here: write_subject ========================
  end if;

  if (decision.effects).hooks is not null and outcome.written_state is not null then
    begin
      for v_hook in select * from pg_catalog.unnest((decision.effects).hooks) loop
  -- ======================== Generated from here on: run_hooks ==========================
  -- ======================== Generated up to here: run_hooks ============================
      end loop;
    exception
      when transaction_rollback or insufficient_resources or program_limit_exceeded
        or operator_intervention or lock_not_available or system_error or internal_error
        or sqlstate 'WR104' or sqlstate 'WR105' then
        raise;
      when others then
        get stacked diagnostics
          outcome.hook_error = message_text, outcome.hook_sqlstate = returned_sqlstate;
    end;
  end if;
end
$$;

-- Reads the subject's row once, with the installer's rights, and answers these questions about it:
--   transition     its guards, instants and legs, given the `context`
--   enters         which quotas of this state are full; `locks` locks their scopes first
--   has_entered    only the quota at this place, whose count already includes the row
--   stay_in        this state's computed ttl
--   wants_entry    the definition's entered_at
--   wants_columns  the columns that are stamps, snapshots or scopes
-- `restored` lays other values over the row first. A deleted row answers only the last three.
create function weir_private.read_facts(
  lifecycle text, subject text, transition text default null,
  context weir.transition_context default null, enters text default null,
  locks boolean default false, has_entered integer default null, stay_in text default null,
  wants_entry boolean default false, wants_columns boolean default false,
  restored jsonb default null
) returns weir_private.facts language plpgsql as $$
begin
  -- ======================== Generated from here on: read_facts =========================
  -- ======================== Generated up to here: read_facts ===========================
  perform weir_private.reject_old_snapshot();
  return null;
end
$$;

-- Locks the subject's row for the sweep, without waiting. Returns whether it got the lock.
create function weir_private.try_lock_subject(lifecycle text, subject text) returns boolean
language plpgsql set row_security = off as $$
#variable_conflict use_variable
begin
  -- ======================== Generated from here on: try_lock_subject ===================
  -- ======================== Generated up to here: try_lock_subject =====================
  perform weir_private.reject_old_snapshot();
  return false;
end
$$;

-- Each lifecycle's part of each section. It is kept as text, so that writing the sections anew
-- needs no look at the other lifecycles' tables.
create table weir_private.accessor_branches (
  lifecycle text collate "C" not null references weir_private.lifecycles,
  section text not null,
  code text not null,
  primary key (lifecycle, section)
);

-- Replaces what stands between a section's two marker lines. No name from a definition can pass
-- for one, since none is as long.
create function weir_private.write_section(accessor regproc, section text) returns void
language plpgsql as $$
declare
  v_body text := (select prosrc from pg_proc where oid = accessor);
  v_marker text := '  -- ' || repeat('=', 24) || ' Generated %s: %s ';
  v_from text := rpad(format(v_marker, 'from here on', section), 90, '=');
  v_to text := rpad(format(v_marker, 'up to here', section), 90, '=');
begin
  perform weir_private.execute_here(format(
    '%s as %L', split_part(pg_get_functiondef(accessor), E'\nAS $', 1),
    concat(split_part(v_body, v_from, 1), v_from,
           (select string_agg(b.code, '' order by b.lifecycle) from weir_private.accessor_branches b
            where b.section = write_section.section),
           E'\n', v_to, split_part(v_body, v_to, 2))));
end
$$;

-- Writes every section anew from the stored branches.
create function weir_private.generate_accessors() returns void
language sql as $$
  select weir_private.write_section(p.oid, section)
  from (values
    ('lock_subject', 'lock_subject'), ('write_subject', 'write_subject'),
    ('write_subject', 'run_hooks'), ('read_facts', 'read_facts'),
    ('try_lock_subject', 'try_lock_subject')
  ) sections (accessor, section)
  join pg_proc p on p.proname = accessor::name and p.pronamespace = 'weir_private'::regnamespace
  where p.prosrc ~ 'Generated from here on'  -- not a namesake that an upgrade has retired
$$;
