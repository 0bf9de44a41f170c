-- The grammar of lifecycles and of plans, and the walk that checks a document against it.

create type weir_private.problem as (
  path text,
  message text
);

-- What the checks need to know about the document as a whole.
create type weir_private.draft as (
  definition jsonb,
  path text[],   -- the schemas that unqualified names are looked for in
  relation oid   -- null if the table was not found
);

-- A kind is one of the objects here, a leaf that leaf_problem knows, or a kind with a prefix:
-- "list of", "map of", or "one of" for words.
create view weir_private.grammar (object, key, kind, is_required) as
values
  ('lifecycle', 'name', 'name', true),
  ('lifecycle', 'table', 'text', true),
  ('lifecycle', 'key', 'column', true),
  ('lifecycle', 'column', 'column', true),
  ('lifecycle', 'initial', 'state name', true),
  ('lifecycle', 'states', 'map of state', true),
  ('lifecycle', 'transitions', 'map of transition', true),
  ('lifecycle', 'soft_delete', 'column', false),
  ('lifecycle', 'entered_at', 'instant', false),
  ('lifecycle', 'direct_writes', 'one of refuse, log', false),
  ('lifecycle', 'insert_states', 'list of state name', false),
  ('lifecycle', 'enqueues_on_failure', 'list of name', false),
  ('lifecycle', 'parent', 'parent', false),

  ('parent', 'lifecycle', 'name', true),
  ('parent', 'column', 'column', true),
  ('parent', 'insert_while', 'list of name', false),

  ('state', 'terminal', 'boolean', false),
  ('state', 'quotas', 'list of quota', false),
  ('state', 'min_dwell', 'duration', false),
  ('state', 'sealed_after', 'duration', false),
  ('state', 'stamps', 'list of stamp', false),
  ('state', 'ttl', 'ttl', false),
  ('state', 'grace', 'duration', false),
  ('state', 'warn_before', 'list of duration', false),
  ('state', 'expires_via', 'transition name', false),
  ('state', 'enqueues_on_warning', 'list of name', false),
  ('state', 'on_enter', 'hook', false),
  ('state', 'on_exit', 'hook', false),
  ('state', 'renamed_from', 'name', false),

  ('quota', 'max', 'max', true),
  ('quota', 'name', 'name', false),
  ('quota', 'scope', 'list of scope', false),
  ('quota', 'checked', 'one of always, on_entry', false),

  ('transition', 'from', 'sources', true),
  ('transition', 'to', 'state name', true),
  ('transition', 'run_by', 'one of user, system, any', false),
  ('transition', 'ignores', 'list of one of freeze, seal, min_dwell', false),
  ('transition', 'requires_actor', 'boolean', false),
  ('transition', 'requires_reason', 'boolean', false),
  ('transition', 'not_before', 'instant', false),
  ('transition', 'not_after', 'instant', false),
  ('transition', 'cooldown', 'duration', false),
  ('transition', 'max_occurrences', 'count', false),
  ('transition', 'guards', 'list of guard', false),
  ('transition', 'guarded_by_client', 'boolean', false),
  ('transition', 'rate_limits', 'list of rate limit', false),
  ('transition', 'costs', 'cost', false),
  ('transition', 'transfers', 'list of transfer', false),
  ('transition', 'requires_parent', 'list of name', false),
  ('transition', 'requires_children', 'map of list of name', false),
  ('transition', 'enqueues', 'list of name', false),
  ('transition', 'handler', 'hook', false),
  ('transition', 'compensation', 'hook', false),
  ('transition', 'snapshots', 'list of snapshot', false),
  ('transition', 'irreversible', 'boolean', false),
  ('transition', 'rollback_within', 'duration', false),
  ('transition', 'renamed_from', 'name', false),

  ('rate limit', 'max_hits', 'count', true),
  ('rate limit', 'per', 'duration', true),
  ('rate limit', 'scope', 'one of actor, subject, actor_and_subject', true),

  ('cost', 'amount', 'amount', true),
  ('cost', 'owner', 'owner', true),
  ('cost', 'bucket', 'name', false),
  ('cost', 'spender', 'spender', false),

  ('transfer', 'from', 'owner', true),
  ('transfer', 'to', 'owner', true),
  ('transfer', 'amount', 'amount', true),
  ('transfer', 'bucket', 'name', false),

  ('plan value', 'plan', 'name', true),
  ('plan value', 'owner', 'owner', true),
  ('plan value', 'default', 'count', false),

  ('plan', 'name', 'name', true),
  ('plan', 'allowances', 'map of allowance', false),
  ('plan', 'budgets', 'list of budget', false),
  ('plan', 'rates', 'map of plan rate', false),
  ('plan', 'slots', 'map of slot', false),
  ('plan', 'values', 'map of count', false),

  -- A term is checked by plan_problems.
  ('allowance', 'amount', 'term', true),
  ('allowance', 'every', 'term', false),
  ('allowance', 'rollover_max', 'term', false),
  ('allowance', 'overage_max', 'term', false),
  ('allowance', 'anchor', 'term', false),
  ('allowance', 'time_zone', 'term', false),
  ('allowance', 'currency', 'name', false),

  ('budget', 'max', 'term', true),
  ('budget', 'every', 'term', false),
  ('budget', 'bucket', 'name', false),
  ('budget', 'each', 'key', false),
  ('budget', 'anchor', 'term', false),
  ('budget', 'time_zone', 'term', false),
  ('budget', 'currency', 'name', false),

  ('plan rate', 'max_hits', 'count', true),
  ('plan rate', 'per', 'duration', true),
  ('plan rate', 'each', 'key', false),

  ('slot', 'max', 'count', true),
  ('slot', 'each', 'key', false);

-- The kinds that may come from {"column": ...} or {"function": ...}, and the types that fit.
create view weir_private.source_kinds (kind, literal_kind, types) as
values
  ('amount', 'count', array['smallint', 'integer', 'bigint']),
  ('instant', 'instant', array['timestamp with time zone', 'timestamp without time zone']),
  ('ttl', 'duration', array['interval', 'timestamp with time zone', 'timestamp without time zone']),
  ('owner', 'key', null);

-- An object's missing and unknown keys, and the problems of its values.
create function weir_private.object_problems(
  draft weir_private.draft, path text, value jsonb, object text
) returns setof weir_private.problem language plpgsql as $$
begin
  return query
  select concat_ws('.', path, key), case
    when g.kind is not null then 'is required'
    else 'is an unknown key; the keys here are ' || (
      select string_agg(k.key, ', ') from weir_private.grammar k
      where k.object = object_problems.object)
  end
  from (select * from weir_private.grammar where grammar.object = object_problems.object) g
  full join weir_private.members(object_problems.value) m using (key)
  where g.kind is null or (g.is_required and m.value is null)
  union all
  select p.*
  from weir_private.grammar g, weir_private.shape_problems(
    draft, concat_ws('.', path, g.key), object_problems.value -> g.key, g.kind) p
  where g.object = object_problems.object and object_problems.value ? g.key;
end
$$;

-- The problems of a value of this kind and of all within it. `path` is its place in the document.
create function weir_private.shape_problems(
  draft weir_private.draft, path text, value jsonb, kind text
) returns setof weir_private.problem language plpgsql as $$
declare
  v_inner text := substring(kind from '^(?:list|map) of (.*)');
  v_is_object boolean := kind in (select g.object from weir_private.grammar g);
begin
  if kind = 'sources' then
    return query select * from weir_private.shape_problems(draft, path, value, 'list of state name')
    where value <> '"*"';
  elsif kind = 'max' then
    return query select * from weir_private.shape_problems(
      draft, path, value, case when value -> 'plan' is null then 'amount' else 'plan value' end);
  elsif kind = 'spender' then
    return query select * from weir_private.shape_problems(draft, path, value, 'list of owner')
    union all
    select path, 'must have at most 8 keys' where value -> 8 is not null;
  elsif kind like 'list of %' and jsonb_typeof(value) <> 'array' then
    return query select path, 'must be a list';
  elsif (v_is_object or kind like 'map of %') and jsonb_typeof(value) <> 'object' then
    return query select coalesce(path, 'definition'), 'must be an object';
  elsif kind like 'list of %' then
    return query
    select p.* from weir_private.items(shape_problems.value) i,
      weir_private.shape_problems(draft, format('%s[%s]', path, i.index), i.value, v_inner) p;
  elsif kind like 'map of %' then
    return query
    select p.* from weir_private.members(shape_problems.value) m, lateral (
      select * from weir_private.shape_problems(
        draft, path || '.' || m.key, to_jsonb(m.key), 'name')
      union all
      select * from weir_private.shape_problems(draft, path || '.' || m.key, m.value, v_inner)) p;
  elsif v_is_object then
    return query select * from weir_private.object_problems(draft, path, value, kind);
  else
    return query select path, message from weir_private.leaf_problem(draft, value, kind) message
    where message is not null;
  end if;
end
$$;
