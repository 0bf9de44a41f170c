-- Defining named plans. That writes only the plan's own rows, and so locks no owner.

-- A valid document's allowances and budgets, under the names of their columns.
create function weir_private.terms_in(definition jsonb) returns jsonb
language sql as $$
  select jsonb_build_object(
    'allowances', coalesce(jsonb_object_agg(bucket, terms) filter (where not is_budget), '{}'),
    'budgets', coalesce(jsonb_agg(jsonb_build_object(
      'bucket', bucket, 'prefix', coalesce(item ->> 'each', ''),
      'anchor', weir_private.utc_text(weir_private.calendar_anchor(terms ->> 'time_zone'))
    ) || terms order by path) filter (where is_budget), '[]'))
  from weir_private.planned_items(definition), lateral (
    select path like 'budgets%',
           jsonb_strip_nulls(jsonb_object_agg(key, weir_private.planned_term(item, bucket, key)))
    from unnest(keys) key
  ) stored (is_budget, terms)
$$;

create function weir_private.store_limits(plan text, definition jsonb) returns void
language plpgsql as $$
declare
  v_limit record;
begin
  delete from weir_private.plan_limits l where l.plan = store_limits.plan;
  for v_limit in
    select kind, m.key, m.value, weir.parse_duration(m.value ->> 'per') as per
    from unnest('{rates,slots,values}'::text[]) kind, weir_private.members(definition -> kind) m
  loop
    insert into weir_private.plan_limits (plan, kind, name, max, per, prefix)
    values (
      plan, v_limit.kind, v_limit.key,
      coalesce(v_limit.value -> 'max_hits', v_limit.value -> 'max', v_limit.value)::bigint,
      v_limit.per, v_limit.value ->> 'each');
  end loop;
end
$$;

create type weir.plan_result as (
  plan text,
  revision integer,
  changed boolean
);

comment on type weir.plan_result is '`changed` is false if the plan was defined like this already.';

-- Stores a valid document as the next revision of `old`, which is all null for a new plan.
create function weir_private.store_plan(old weir_private.plans, definition jsonb, on_change text)
returns integer language plpgsql as $$
declare
  v_new weir_private.plans := old;
begin
  v_new.revision := coalesce(old.revision, 0) + 1;
  v_new.terms := weir_private.terms_in(definition);
  v_new.rate_names := array(
    select unnest(old.rate_names) union select jsonb_object_keys(definition -> 'rates'));
  if v_new.terms is distinct from old.terms then
    v_new.terms_since := v_new.revision;
    v_new.terms_at := weir_private.now();
    v_new.on_change := on_change;
  end if;
  insert into weir_private.plans (
    plan, revision, definition, terms, terms_since, terms_at, on_change, rate_names)
  values (
    definition ->> 'name', v_new.revision, definition, v_new.terms, v_new.terms_since,
    v_new.terms_at, v_new.on_change, v_new.rate_names)
  on conflict on constraint plans_pkey do update
    set revision = excluded.revision, definition = excluded.definition, terms = excluded.terms,
        terms_since = excluded.terms_since, terms_at = excluded.terms_at,
        on_change = excluded.on_change, rate_names = excluded.rate_names;
  perform weir_private.store_limits(definition ->> 'name' collate "C", definition);
  return v_new.revision;
end
$$;

create function weir.define_plan(document jsonb, on_change text default 'next_period')
returns setof weir.plan_result
language plpgsql rows 1 set search_path = pg_catalog, pg_temp as $$
declare
  v_old weir_private.plans;
  v_result weir.plan_result;
begin
  perform weir_private.reject_null('document') where document is null;
  document := jsonb_strip_nulls(weir_private.valid_document('document', document, 65536));
  on_change := coalesce(on_change, 'next_period');
  if on_change not in ('keep_usage', 'next_period') then
    perform weir_private.bad_argument('invalid_on_change', format(
      'on_change must be next_period or keep_usage, not %s', weir_private.quoted(on_change)));
  end if;
  perform weir_private.require_no_problems(
    array(select p from weir_private.plan_problems(document) p));

  perform weir_private.lock_configuration();
  v_result.plan := document ->> 'name';
  select * into v_old from weir_private.plans p where p.plan = v_result.plan collate "C";
  v_result.changed := v_old.definition is distinct from document;
  v_result.revision := case when v_result.changed
    then weir_private.store_plan(v_old, document, on_change) else v_old.revision end;
  return next v_result;
end
$$;

comment on function weir.define_plan is
'Defines a plan, or defines it again; a bad document raises WR102 with every problem. Its rates,
slots and values apply at once. The sweep carries its allowances and budgets to the subscribers:
from each one''s next period, or with `on_change` keep_usage, for the current one too.';

create function weir.drop_plan(plan text) returns boolean
language plpgsql set search_path = pg_catalog, pg_temp as $$
declare
  v_plan text collate "C" := weir_private.valid_name('plan', plan);
  v_existed boolean;
begin
  perform weir_private.require_read_committed('dropping a plan'), weir_private.lock_configuration();
  delete from weir_private.plans p where p.plan = v_plan;  -- waits for those who are subscribing
  v_existed := found;
  if exists (select 1 from weir.subscriptions s where v_plan in (s.plan, s.next_plan)) then
    perform weir_private.bad_argument(
      'plan_in_use', format('plan %s still has subscribers', weir_private.quoted(plan)));
  end if;
  delete from weir_private.plan_limits l where l.plan = v_plan;
  return v_existed;
end
$$;

comment on function weir.drop_plan is
'Removes a plan that nobody is on or waiting for, and says whether it was there.';

-- For the view, as read_defaults is.
create function weir_private.read_plans()
returns table (plan text, revision integer, definition jsonb)
language sql stable security definer set search_path = pg_catalog, pg_temp as $$
  select p.plan, p.revision, p.definition from weir_private.plans p
$$;

create view weir.plans as
select plan collate "C" as plan, revision, definition from weir_private.read_plans();

comment on view weir.plans is 'What weir.define_plan has stored.';
