create function weir.credit_balance(
  owner text, bucket text default 'default', as_of timestamptz default null
) returns bigint
language plpgsql stable security definer set search_path = pg_catalog, pg_temp :by_key as $$
declare
  v_owner text collate "C" := weir_private.valid_key('owner', owner);
  v_bucket text collate "C" := weir_private.bucket_or_default(bucket);
  v_at timestamptz := coalesce(as_of, weir_private.now());
  v_balance bigint;
  v_due_at timestamptz;
begin
  select ledger.balance, (select o.due_at from weir_private.credit_owners o where o.owner = v_owner)
  into v_balance, v_due_at
  from weir_private.ledger_sum(v_owner, v_bucket, as_of) ledger;

  if v_due_at <= v_at then
    return v_balance + weir_private.due_change(v_owner, v_bucket, v_at);
  end if;
  return v_balance;
end
$$;

comment on function weir.credit_balance is
'A bucket''s balance, now or at `as_of`; 0 for an unknown owner. Takes no lock, and costs the same
however long the ledger is.';

create function weir.credit_available(owner text, bucket text default 'default') returns bigint
language plpgsql stable security definer set search_path = pg_catalog, pg_temp :by_key as $$
begin
  return (weir_private.view_account(
    weir_private.valid_key('owner', owner) collate "C", weir_private.bucket_or_default(bucket),
    weir_private.now())).available;
end
$$;

comment on function weir.credit_available is 'A bucket''s balance less its open holds.';

-- Hops through the index from one bucket to the next, without reading their entries.
create function weir.credit_buckets(owner text) returns setof text
language plpgsql stable security definer set search_path = pg_catalog, pg_temp :by_key as $$
declare
  v_owner text collate "C" := weir_private.valid_key('owner', owner);
  v_due text[] := array(select distinct d.bucket from weir_private.due_entries(v_owner) d);
  v_bucket text collate "C" := '';
begin
  loop
    v_bucket := least(
      (select e.bucket from weir_private.credit_entries e
       where e.owner = v_owner and e.bucket > v_bucket order by e.bucket limit 1),
      (select min(due collate "C") from unnest(v_due) due where due collate "C" > v_bucket));
    exit when v_bucket is null;
    return next v_bucket;
  end loop;
end
$$;

comment on function weir.credit_buckets is 'The buckets in which an owner has entries, in order.';

create function weir.credit_accounts(
  after_owner text default '', after_bucket text default '', max_accounts integer default 100
) returns table (owner text, bucket text)
language plpgsql stable security definer set search_path = pg_catalog, pg_temp :by_key as $$
begin
  owner := coalesce(after_owner, '');
  bucket := coalesce(after_bucket, '');
  for place in 1 .. weir_private.valid_number('max_accounts', coalesce(max_accounts, 100), 1, 10000)
  loop
    select e.owner, e.bucket into owner, bucket from weir_private.credit_entries e
    where (e.owner, e.bucket) > (credit_accounts.owner, credit_accounts.bucket)
    order by e.owner, e.bucket limit 1;
    exit when not found;
    return next;
  end loop;
end
$$;

comment on function weir.credit_accounts is
'A page of the owners and buckets that have entries, in order. For the next page, pass the last row.
It does not read the entries.';

create function weir.credit_total(
  owner text, buckets text[] default null, as_of timestamptz default null
) returns numeric
language sql stable security definer set search_path = pg_catalog, pg_temp as $$
  select coalesce(sum(weir.credit_balance(owner, bucket, as_of)), 0)
  from weir.credit_buckets(owner) bucket
  where buckets is null or bucket = any (buckets collate "C")
$$;

comment on function weir.credit_total is 'The sum of the named buckets, or of all of an owner''s.';
