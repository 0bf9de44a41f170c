-- Rules that contradict each other, or that would quietly never apply.

-- Expiry keys that lack their partner, and an expires_via that the sweep could never apply.
create function weir_private.expiry_problems(definition jsonb) returns setof weir_private.problem
language sql immutable as $$
  select format('states.%s.%s', s.key, p.key), p.message
  from weir_private.members(definition -> 'states') s
  cross join lateral (select definition -> 'transitions' -> (s.value ->> 'expires_via')) t (via)
  cross join lateral (
    select key, 'needs expires_via'
    from unnest('{ttl,grace,warn_before,enqueues_on_warning}'::text[]) key
    where s.value ? key and not s.value ? 'expires_via'
    union all
    select 'enqueues_on_warning', 'needs warn_before'
    where s.value ? 'enqueues_on_warning' and not s.value ? 'warn_before'
    union all
    select 'expires_via', case
      when s.key <> all (weir_private.from_states(definition, via)) or via ->> 'to' = s.key then
        'must lead out of this state'
      when coalesce(via ->> 'run_by', 'user') = 'user' then 'must have run_by system or any'
      when s.value ? 'sealed_after' and not coalesce(via -> 'ignores' ? 'seal', false) then
        'must ignore the seal, since this state has sealed_after'
    end
    where via is not null
  ) p (key, message)
$$;

-- A row for each quota, whose message is null if nothing is wrong with it.
create function weir_private.quota_problems(definition jsonb) returns setof weir_private.problem
language sql immutable as $$
  select format('states.%s.quotas[%s]', s.key, q.index), case
    when q.value ->> 'checked' = 'on_entry' and s.key = definition ->> 'initial' then
      'on_entry does not count creation, so it cannot limit the initial state'
    when q.value ? 'name'
         and row_number() over (partition by s.key, q.value -> 'name' order by q.index) > 1 then
      'has the name of an earlier quota'
    when (select count(*) <> count(distinct c.value)
      from weir_private.items(q.value -> 'scope') c) then
      'names a scope column twice'
  end
  from weir_private.members(definition -> 'states') s, weir_private.items(s.value -> 'quotas') q
$$;

-- Transitions that can never start, and rate limits that would share a window.
create function weir_private.transition_problems(definition jsonb)
returns setof weir_private.problem language sql stable as $$
  select format('transitions.%s.%s', t.key, p.key), p.message
  from weir_private.members(definition -> 'transitions') t
  cross join lateral (
    select 'from', 'must name a state' where t.value -> 'from' = '[]'
    union all
    select 'from', format('state %s is terminal', weir_private.quoted(state))
    from unnest(weir_private.from_states(definition, t.value)) state
    where definition -> 'states' -> state -> 'terminal' = 'true'
    union all
    select 'transfers', 'must have at most 16 legs' where t.value -> 'transfers' -> 16 is not null
    union all
    select 'requires_parent', 'needs the lifecycle to have a parent'
    where t.value ? 'requires_parent' and not definition ? 'parent'
    union all
    select 'requires_parent', 'must name a state' where t.value -> 'requires_parent' = '[]'
    union all
    select 'requires_children.' || c.key, 'must name a state'
    from weir_private.members(t.value -> 'requires_children') c where c.value = '[]'
    union all
    select format('rate_limits[%s]', max(r.index)), 'has the scope and window of an earlier limit'
    from weir_private.items(t.value -> 'rate_limits') r
    where weir_private.time_problem(r.value ->> 'per', 'duration') is null
    group by r.value -> 'scope', (r.value ->> 'per')::interval having count(*) > 1
  ) p (key, message)
$$;

-- What a definition says of other lifecycles that is not so, or not yet.
create function weir_private.family_problems(definition jsonb) returns setof weir_private.problem
language sql stable as $$
  with named (path, lifecycle, states, is_child) as (
    select 'parent', definition #>> '{parent,lifecycle}',
           definition #> '{parent,insert_while}', false
    where definition ? 'parent'
    union all
    select format('transitions.%s.requires_parent', t.key), definition #>> '{parent,lifecycle}',
           t.value -> 'requires_parent', false
    from weir_private.members(definition -> 'transitions') t where t.value ? 'requires_parent'
    union all
    select format('transitions.%s.requires_children.%s', t.key, c.key), c.key, c.value, true
    from weir_private.members(definition -> 'transitions') t,
         weir_private.members(t.value -> 'requires_children') c
  )
  select n.path, format('lifecycle %s %s', weir_private.quoted(n.lifecycle), fault)
  from named n, lateral (
    select case when n.lifecycle = $1 ->> 'name' then $1 else (
      select l.definition from weir_private.lifecycles l
      where l.lifecycle = n.lifecycle and l.attached) end
  ) other (document), lateral (
    select 'is not in force' where other.document is null
    union all
    select 'does not name this one as its parent'
    where n.is_child and coalesce(other.document #>> '{parent,lifecycle}', '') <> $1 ->> 'name'
      and other.document is not null
    union all
    select 'has no state ' || weir_private.quoted(state)
    from unnest(weir_private.texts(n.states)) state where not other.document -> 'states' ? state
  ) faults (fault)
$$;

-- A document without its nulls, with its table looked up on the path.
create function weir_private.new_draft(definition jsonb, path text[]) returns weir_private.draft
language plpgsql as $$
declare
  v_draft weir_private.draft;
begin
  perform weir_private.reject_null('definition') where definition is null;
  v_draft.definition :=
    jsonb_strip_nulls(weir_private.valid_document('definition', definition, 1048576));
  v_draft.path := array(select s from unnest(path) s where not starts_with(s, 'pg_temp'));
  v_draft.relation := weir_private.find_table(definition ->> 'table', v_draft.path);
  return v_draft;
end
$$;

-- Every reason to refuse a definition, ordered by its place in the document.
create function weir_private.problems_of(draft weir_private.draft)
returns setof weir_private.problem language sql as $$
  select * from (
    select * from weir_private.shape_problems(draft, null, draft.definition, 'lifecycle')
    union all select * from weir_private.table_problems(draft)
    union all select * from weir_private.expiry_problems(draft.definition)
    union all select * from weir_private.quota_problems(draft.definition)
    union all select * from weir_private.transition_problems(draft.definition)
    union all select * from weir_private.rename_problems(draft.definition)
  ) p
  where p.message is not null
  order by p.path collate "C"
$$;

-- Raises WR102 with them all, if there are any.
create function weir_private.require_no_problems(problems weir_private.problem[]) returns void
language sql as $$
  select weir_private.fail(
    'WR102', 'invalid_definition',
    'the definition is not valid:' || string_agg(format(E'\n  %s: %s', p.path, p.message), ''),
    jsonb_build_object('problems', jsonb_agg(p)))
  from unnest(problems) p having count(*) > 0
$$;
