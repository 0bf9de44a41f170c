-- A money bucket is an ordinary bucket whose amounts are minor units of one currency.
create table weir_private.credit_currencies (
  bucket text collate "C" primary key,
  currency text collate "C" not null,
  scale integer not null constraint scale_fits_bigint check (scale between 0 and 18)
);

-- For the view, as read_defaults is.
create function weir_private.read_currencies()
returns table (bucket text, currency text, scale integer)
language sql stable security definer set search_path = pg_catalog, pg_temp as $$
  select c.bucket, c.currency, c.scale from weir_private.credit_currencies c
$$;

create view weir.money_buckets as
select bucket collate "C" as bucket, currency collate "C" as currency, scale
from weir_private.read_currencies();

comment on view weir.money_buckets is 'What weir.configure_money has set.';

create function weir.configure_money(bucket text, currency text, scale integer) returns void
language plpgsql set search_path = pg_catalog, pg_temp as $$
declare
  v_new weir_private.credit_currencies;
begin
  v_new.bucket := weir_private.valid_name('bucket', bucket);
  v_new.currency := weir_private.valid_name('currency', currency);
  v_new.scale := weir_private.valid_number('scale', scale, 0, 18)::integer;
  if exists (select from weir_private.credit_currencies c where c = v_new) then
    return;
  end if;
  perform weir_private.require_read_committed('setting a currency');

  -- The delete waits for money calls in progress, and fails those that have an older snapshot.
  delete from weir_private.credit_currencies c where c.bucket = v_new.bucket;
  if exists (select 1 from weir_private.credit_entries e where e.bucket = v_new.bucket)
     or exists (select 1 from weir_private.credit_holds h where h.bucket = v_new.bucket)
     or exists (select 1 from weir_private.credit_allowances a where a.bucket = v_new.bucket)
     or exists (select 1 from weir_private.credit_budgets b where b.bucket = v_new.bucket)
     or exists (select 1 from weir_private.scheduled_credits s where s.bucket = v_new.bucket)
     or exists (select 1 from weir_private.plans p
                where p.terms -> 'allowances' ? v_new.bucket or p.terms -> 'budgets'
                  @> jsonb_build_array(jsonb_build_object('bucket', v_new.bucket))) then
    perform weir_private.bad_argument(
      'currency_fixed',
      format('bucket %s has amounts in it, so its currency and scale are fixed',
             weir_private.quoted(bucket)));
  end if;
  insert into weir_private.credit_currencies (bucket, currency, scale)
  values (v_new.bucket, v_new.currency, v_new.scale);
end
$$;

comment on function weir.configure_money is
'Gives a bucket, for all owners, a currency and a number of decimals. They are fixed once the bucket
has entries, holds, allowances or budgets, or is named in a plan.';

-- Keeps the bucket's scale from changing before an amount is written.
create function weir_private.lock_currency(bucket text) returns void
language plpgsql as $$
begin
  perform from weir_private.credit_currencies c where c.bucket = lock_currency.bucket for key share;
end
$$;

-- The value of 1 in a money bucket's ledger, such as 0.01.
create function weir_private.unit_of(kept weir_private.credit_currencies) returns numeric
language sql immutable
return ('1e-' || (kept).scale::text)::numeric;

-- The same, by the bucket's name. Raises unless it holds this currency.
create function weir_private.minor_unit(bucket text, currency text) returns numeric
language plpgsql stable as $$
declare
  v_kept weir_private.credit_currencies;
begin
  select * into v_kept from weir_private.credit_currencies c where c.bucket = minor_unit.bucket;
  if not found then
    perform weir_private.bad_argument(
      'not_a_money_bucket',
      format('bucket %s has no currency; see weir.configure_money', weir_private.quoted(bucket)));
  elsif v_kept.currency <> weir_private.valid_name('currency', currency) then
    perform weir_private.bad_argument(
      'currency_mismatch',
      format('bucket %s holds %s, not %s', weir_private.quoted(bucket),
             weir_private.quoted(v_kept.currency), weir_private.quoted(currency)));
  end if;
  return weir_private.unit_of(v_kept);
end
$$;

-- The amount as a count of `unit`. Raises rather than rounds.
create function weir_private.in_minor_units(amount numeric, unit numeric) returns bigint
language plpgsql as $$
begin
  if amount in ('NaN', 'Infinity', '-Infinity') then
    perform weir_private.bad_argument(
      'invalid_amount', format('amount must be a finite number, not %s', amount));
  elsif min_scale(amount) > scale(unit) then
    perform weir_private.bad_argument(
      'too_many_decimals',
      format('amount has %s decimals; the bucket keeps %s', min_scale(amount), scale(unit)));
  end if;
  return case when amount is not null then weir_private.checked_bigint(div(amount, unit)) end;
end
$$;

-- A bucket's currency; all null if it holds plain credits.
create function weir_private.find_currency(bucket text) returns weir_private.credit_currencies
language plpgsql stable as $$
declare
  v_kept weir_private.credit_currencies;
begin
  select * into v_kept from weir_private.credit_currencies c where c.bucket = find_currency.bucket;
  return v_kept;
end
$$;

-- A ledger amount for a message: 150, or in a money bucket, 1.50 USD.
create function weir_private.amount_text(kept weir_private.credit_currencies, amount numeric)
returns text language sql immutable
return coalesce(
  (amount * weir_private.unit_of(kept))::text || ' ' || (kept).currency, amount::text);

-- The denials with their figures in whole currency units.
create function weir_private.denials_in_units(denials jsonb, unit numeric) returns jsonb
language sql stable as $$
  select coalesce(jsonb_agg(denial || (
    select jsonb_object_agg(key, value::numeric * unit) from jsonb_each(denial)
    where jsonb_typeof(value) = 'number') order by place), '[]')
  from jsonb_array_elements(denials) with ordinality d (denial, place)
$$;

create function weir.to_minor_units(amount numeric, currency text, bucket text default 'default')
returns bigint
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
  v_bucket text collate "C" := weir_private.bucket_or_default(bucket);
begin
  if not current_setting('transaction_read_only')::boolean then
    perform weir_private.lock_currency(v_bucket);
  end if;
  return weir_private.in_minor_units(amount, weir_private.minor_unit(v_bucket, currency));
end
$$;

comment on function weir.to_minor_units is
'An amount of money as the bucket''s ledger counts it, for any credit function to take: 1.50 is 150
at a scale of 2. Raises if the bucket holds another currency, or the amount would need rounding.';

create function weir.in_currency(answer jsonb, currency text, bucket text default 'default')
returns jsonb
language plpgsql stable security definer set search_path = pg_catalog, pg_temp as $$
declare
  v_unit numeric :=
    weir_private.minor_unit(weir_private.bucket_or_default(bucket) collate "C", currency);
begin
  if jsonb_typeof(answer) = 'number' then
    return to_jsonb(answer::numeric * v_unit);
  elsif jsonb_typeof(answer) is distinct from 'object' then
    return answer;
  end if;

  if answer -> 'denials' <> '[]' and jsonb_typeof(answer -> 'denials') = 'array' then
    answer := jsonb_set(
      answer, '{denials}', weir_private.denials_in_units(answer -> 'denials', v_unit));
  end if;
  return answer || (
    select coalesce(jsonb_object_agg(name, (answer -> name)::numeric * v_unit), '{}')
    from unnest(array[
      'amount', 'available', 'balance', 'below', 'captured', 'collected', 'held', 'max',
      'minimum_balance', 'next_amount', 'overage', 'overage_max', 'remaining', 'reported',
      'requested', 'reserved', 'rolled_over', 'rollover', 'rollover_max', 'unpaid', 'used']) name
    where jsonb_typeof(answer -> name) = 'number');
end
$$;

comment on function weir.in_currency is
'A credit function''s answer, or a row of a credit view, as JSON in whole currency units. It
converts the amounts and the denials, and leaves ids and metadata alone.';

create function weir.id_in_bucket(owner text, id bigint, bucket text default 'default')
returns bigint
language plpgsql stable security definer set search_path = pg_catalog, pg_temp :by_key as $$
declare
  v_owner text collate "C" := weir_private.valid_key('owner', owner);
  v_wanted text collate "C" := weir_private.bucket_or_default(bucket);
  v_actual text collate "C";
begin
  select e.bucket into v_actual from weir_private.credit_entries e
  where e.owner = v_owner and e.entry_id = id
  union all
  select h.bucket from weir_private.credit_holds h where h.owner = v_owner and h.hold_id = id;
  if not found then
    v_actual := coalesce(
      (weir_private.scheduled_credit(v_owner, id)).bucket,
      (select d.bucket collate "C" from weir_private.due_entries(v_owner) d where d.entry_id = id));
  end if;

  if v_actual <> v_wanted then
    perform weir_private.bad_argument(
      'wrong_bucket',
      format('entry or hold %s is in bucket %s, not %s', id, weir_private.quoted(v_actual),
             weir_private.quoted(v_wanted)));
  end if;
  return id;
end
$$;

comment on function weir.id_in_bucket is
'Returns the id of an entry or a hold, or raises if it is in another of the owner''s buckets, where
an amount from weir.to_minor_units would mean something else.';
