-- Reading a plan's document. Its shape is in the grammar, beside that of a lifecycle.

-- One amount of an allowance or a budget, in the ledger's units. On a money bucket the item must
-- name its currency, so that no amount is taken for minor units.
create function weir_private.planned_amount(item jsonb, bucket text, key text) returns bigint
language plpgsql as $$
declare
  v_money weir_private.credit_currencies;
begin
  perform weir_private.lock_currency(bucket);
  v_money := weir_private.find_currency(bucket);
  if v_money.currency is not null and not item ? 'currency' then
    perform weir_private.bad_argument('currency_mismatch', format(
      'bucket %s holds money, so add currency = %s, and give amounts as decimals',
      weir_private.quoted(bucket), weir_private.quoted(v_money.currency)));
  end if;
  return weir_private.valid_limit(key, weir_private.ledger_amount(
    key, coalesce(item ->> key, '0'),
    case when item ? 'currency' then weir_private.minor_unit(bucket, item ->> 'currency') end));
end
$$;

-- One key of an allowance or a budget as it is stored, or its default.
create function weir_private.planned_term(item jsonb, bucket text, key text) returns jsonb
language sql as $$
  select case key
    when 'every' then to_jsonb(weir_private.duration_text(
      weir_private.valid_every(weir.parse_duration(coalesce(item ->> key, '1 month')))))
    when 'time_zone' then to_jsonb(weir_private.valid_zone(coalesce(item ->> key, 'UTC')))
    when 'anchor' then to_jsonb(weir_private.utc_text(weir_private.instant_in(item, key)))
    else to_jsonb(weir_private.planned_amount(item, bucket, key))
  end
$$;

-- Why planned_term would raise; null if it would not.
create function weir_private.term_problem(item jsonb, bucket text, key text) returns text
language plpgsql as $$
begin
  perform weir_private.planned_term(item, bucket, key);
  return null;
exception when data_exception then
  return sqlerrm;
end
$$;

-- The allowances and budgets of a document, each with the keys that planned_term reads.
create function weir_private.planned_items(definition jsonb)
returns table (path text, bucket text, item jsonb, keys text[]) language sql immutable as $$
  select 'allowances.' || m.key, m.key, m.value,
         '{amount,rollover_max,overage_max,every,time_zone,anchor}'::text[]
  from weir_private.members(definition -> 'allowances') m
  union all
  select format('budgets[%s]', i.index), coalesce(i.value ->> 'bucket', 'default'), i.value,
         '{max,every,time_zone,anchor}'::text[]
  from weir_private.items(definition -> 'budgets') i
$$;

-- Budgets that would fall on the same spender with the same period.
create function weir_private.budget_clashes(definition jsonb) returns setof weir_private.problem
language sql as $$
  with budgets as materialized (
    select row_number() over () as place, path, bucket, coalesce(item ->> 'each', '') as prefix,
           (weir_private.planned_term(item, bucket, 'every') #>> '{}')::interval as every
    from weir_private.planned_items(definition)
    where path like 'budgets%' and weir_private.term_problem(item, bucket, 'every') is null
  )
  select b.path, 'has the bucket, period and spenders of ' || min(a.path)
  from budgets a join budgets b
    on a.place < b.place and (a.bucket, a.every) = (b.bucket, b.every)
      and weir_private.months_in(a.every) = weir_private.months_in(b.every)
      and (a.prefix = '') = (b.prefix = '')
      and (starts_with(a.prefix, b.prefix) or starts_with(b.prefix, a.prefix))
  group by b.path
$$;

-- Every reason to refuse a plan, ordered by its place in the document.
create function weir_private.plan_problems(definition jsonb) returns setof weir_private.problem
language plpgsql as $$
declare
  v_draft weir_private.draft;
begin
  v_draft.definition := definition;
  return query
  select * from (
    select * from weir_private.shape_problems(v_draft, null, definition, 'plan')
    union all
    select i.path || '.' || key, weir_private.term_problem(i.item, i.bucket, key)
    from weir_private.planned_items(definition) i, unnest(i.keys) key where i.item ? key
    union all
    select part || '.' || m.key, 'a name here takes only ASCII letters, digits, "_", "." and "-"'
    from unnest('{rates,slots}'::text[]) part, weir_private.members(definition -> part) m
    where m.key collate "C" ~ '[^A-Za-z0-9_.-]'
    union all
    select format('slots.%s.max', m.key), 'must be from 1 to 10000'
    from weir_private.members(definition -> 'slots') m
    where m.value @? '$.max ? (@ == 0 || @ > 10000)'
    union all
    select * from weir_private.budget_clashes(definition)
  ) p
  where p.message is not null
  order by p.path collate "C";
end
$$;
