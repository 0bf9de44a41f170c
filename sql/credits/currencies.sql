-- A money bucket is an ordinary bucket whose amounts are minor units of one currency.
create table weir_private.credit_currencies (
  bucket text collate "C" primary key,
  currency text collate "C" not null,
  scale integer not null constraint scale_fits_bigint check (scale between 0 and 18)
);

create view weir.money_buckets as
select bucket, currency, scale from weir_private.credit_currencies;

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
  if exists (select from weir_private.credit_entries e where e.bucket = v_new.bucket) then
    perform weir_private.bad_argument(
      'currency_fixed',
      format('bucket %s has entries, so its currency and scale are fixed',
             weir_private.quoted(bucket)));
  end if;
  insert into weir_private.credit_currencies (bucket, currency, scale)
  values (v_new.bucket, v_new.currency, v_new.scale);
end
$$;

comment on function weir.configure_money is
'Gives a bucket, for all owners, a currency and a number of decimals. They are fixed once the bucket
has entries.';

-- The value of 1 in the bucket's ledger, such as 0.01. Raises unless it holds this currency.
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
  return ('1e-' || v_kept.scale)::numeric;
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
