-- A definition, compiled. Names are resolved and quoted, and a column marked "SQL" holds an
-- expression over the subject's row `t`. States and transitions are here only while attached.

create table weir_private.lifecycles (
  lifecycle text collate "C" constraint lifecycles_pkey primary key,
  number integer generated always as identity,  -- names its generated functions and triggers
  revision integer not null,
  definition jsonb not null,
  attached boolean not null,
  first_attached_at timestamptz not null,
  defined_at timestamptz not null,
  search_path text not null,  -- for the user's functions that run with the installer's rights
  table_schema text not null,
  table_name text not null,
  table_sql text not null,
  key_column text not null,
  key_kind text not null,    -- integer, uuid or text
  key_cast text not null,    -- turns a subject into a key
  key_equals text not null,  -- the key type's own operator
  state_column text not null,
  state_type text not null,
  initial text not null,
  deletion_test text,  -- SQL, less its leading "t."
  entered_at text,  -- SQL
  logs_direct_writes boolean not null,
  enqueues_on_failure text[],
  parent_test text,  -- SQL: the row is a child of the subject $1[1]
  constraint revisions_count_from_one check (revision >= 1),
  constraint key_kind_is_known check (key_kind in ('integer', 'uuid', 'text'))
);

create type weir_private.quota as (
  lifecycle text collate "C",
  state text collate "C",
  name text,
  quota_id bigint,  -- a hash of what is counted, for its lock rows
  scope text[],
  max bigint,
  max_sql text,
  holds_plain_writes boolean
);

create table weir_private.states (
  lifecycle text collate "C" not null references weir_private.lifecycles,
  state text collate "C" not null,
  revision integer not null,
  terminal boolean not null,
  insertable boolean not null,
  min_dwell interval,
  sealed_after interval,
  ttl interval,
  expires_at text,  -- SQL, for a ttl that a column or function gives as an instant
  grace interval not null,
  warn_before interval[],
  expires_via text,
  enqueues_on_warning text[],
  stamps text[],
  on_enter text,
  on_exit text,
  quotas weir_private.quota[],  -- in lock order
  ttl_sql text,  -- SQL, for one that it gives as a duration
  primary key (lifecycle, state),
  constraint ttl_has_one_source check (num_nonnulls(ttl, ttl_sql, expires_at) <= 1),
  constraint ttl_has_a_way_out
  check (expires_via is not null or num_nonnulls(ttl, ttl_sql, expires_at) = 0)
);

create type weir_private.transition_rate as (
  scope text,
  max_hits bigint,
  per interval
);

-- The usual call reads this row alone. The flags keep it from paying for rules that are not used.
create table weir_private.transitions (
  lifecycle text collate "C" not null references weir_private.lifecycles,
  transition text collate "C" not null,
  revision integer not null,
  has_checks boolean not null,   -- any rule but its states, its run_by and its quotas
  has_effects boolean not null,  -- stamps, snapshots, hooks, a ttl to compute, or jobs
  has_hooks boolean not null,
  from_states text[] collate "C" not null,
  to_state text collate "C" not null,
  run_by text not null,
  ignores text[] not null,
  requires_actor boolean not null,
  requires_reason boolean not null,
  irreversible boolean not null,
  not_before text,  -- SQL
  not_after text,   -- SQL
  cooldown interval,
  max_occurrences bigint,
  guards text[],  -- SQL, each giving a denial's code or null
  rate_limits weir_private.transition_rate[],
  handler text,
  compensation text,
  snapshots text[],
  rollback_within interval,
  enqueues text[],
  guard_names text[],
  has_stay_rules boolean not null,  -- a state that it leaves has a minimum dwell or a seal
  has_quotas boolean not null,      -- this and the rest are of to_state
  stamps text[],
  ttl interval,
  computes_ttl boolean not null,
  legs text,  -- SQL statements that work out its transfers and its cost
  parent text collate "C",  -- the lifecycle of the subject's parent
  requires_parent text[],
  requires_children jsonb,
  primary key (lifecycle, transition),
  constraint run_by_is_known check (run_by in ('user', 'system', 'any')),
  constraint hooks_are_effects check (has_effects or not has_hooks)
);

-- Generated code is always current, but tables are read through the snapshot. A snapshot from
-- before the definition would apply old rules, and miss rows that took no lock, so it must go.
create function weir_private.reject_old_snapshot() returns void
language sql as $$
  select weir_private.fail(
    '40001', 'definition_changed', 'a lifecycle was redefined during this transaction; retry it')
$$;

-- A lifecycle's row, or an error. `code_revision` is that of the generated code that is calling,
-- and raises 40001 if the snapshot has only an older one.
create function weir_private.find_lifecycle(lifecycle text, code_revision integer default null)
returns weir_private.lifecycles language plpgsql stable as $$
declare
  v_name text collate "C" := weir_private.valid_name('lifecycle', lifecycle);
  v_lifecycle weir_private.lifecycles;
begin
  select * into v_lifecycle from weir_private.lifecycles l where l.lifecycle = v_name;
  if not found then
    perform weir_private.bad_argument('definition_lost', weir_private.lost_message(lost))
    from weir_private.lost_lifecycles() lost where lost.lifecycle = v_name;
  end if;
  if code_revision > coalesce(v_lifecycle.revision, 0) then
    perform weir_private.reject_old_snapshot();
  elsif v_lifecycle.lifecycle is null then
    perform weir_private.bad_argument(
      'unknown_lifecycle', format('there is no lifecycle %s', weir_private.quoted(lifecycle)));
  end if;
  return v_lifecycle;
end
$$;

-- Like find_lifecycle, but a detached lifecycle is an error too.
create function weir_private.attached_lifecycle(lifecycle text, code_revision integer default null)
returns weir_private.lifecycles language plpgsql stable as $$
declare
  v_lifecycle weir_private.lifecycles := weir_private.find_lifecycle(lifecycle, code_revision);
begin
  if not v_lifecycle.attached then
    perform weir_private.bad_argument(
      'lifecycle_detached',
      format('lifecycle %s is detached; define it again', weir_private.quoted(lifecycle)));
  end if;
  return v_lifecycle;
end
$$;

-- A state's rules; null if the definition lacks it.
create function weir_private.find_state(lifecycle text, state text) returns weir_private.states
language plpgsql stable as $$
begin
  return (select s from weir_private.states s
          where s.lifecycle = find_state.lifecycle and s.state = find_state.state);
end
$$;

-- A transition's rules; null if the definition lacks it.
create function weir_private.find_transition(lifecycle text, transition text)
returns weir_private.transitions language plpgsql stable as $$
begin
  return (select t from weir_private.transitions t
          where t.lifecycle = find_transition.lifecycle
            and t.transition = find_transition.transition);
end
$$;

-- Every quota of a lifecycle, with its place among those of its state.
create function weir_private.quotas_of(lifecycle text)
returns table (quota weir_private.quota, place integer) language sql stable as $$
  select s.quotas[place], place from weir_private.states s, generate_subscripts(s.quotas, 1) place
  where s.lifecycle = quotas_of.lifecycle
$$;

-- The columns whose values the lifecycle may keep or show: its stamps, snapshots and scopes.
create function weir_private.remembered_columns(lifecycle text) returns setof text
language sql stable as $$
  select unnest(s.stamps) from weir_private.states s where s.lifecycle = $1
  union
  select unnest(t.snapshots) from weir_private.transitions t where t.lifecycle = $1
  union
  select unnest((q.quota).scope) from weir_private.quotas_of($1) q
$$;

-- A state's rules, or the error that says why there are none.
create function weir_private.declared_state(lifecycle text, state text, code_revision integer)
returns weir_private.states language plpgsql stable as $$
declare
  v_state weir_private.states := weir_private.find_state(lifecycle, state);
begin
  if v_state.state is null or v_state.revision < code_revision then
    perform weir_private.attached_lifecycle(lifecycle, code_revision);
    perform weir_private.bad_argument(
      'unknown_state',
      format('lifecycle %s has no state %s',
             weir_private.quoted(lifecycle), weir_private.quoted(state)));
  end if;
  return v_state;
end
$$;

-- A transition's rules, or the error that says why there are none.
create function weir_private.declared_transition(lifecycle text, transition text)
returns weir_private.transitions language plpgsql stable as $$
declare
  v_rule weir_private.transitions := weir_private.find_transition(
    (weir_private.attached_lifecycle(lifecycle)).lifecycle,
    weir_private.valid_name('transition', transition) collate "C");
begin
  if v_rule.transition is null then
    perform weir_private.bad_argument(
      'unknown_transition',
      format('lifecycle %s has no transition %s',
             weir_private.quoted(lifecycle), weir_private.quoted(transition)));
  end if;
  return v_rule;
end
$$;
