-- One owner's rows of the views. On Citus, a role that has written cannot read the views themselves
-- until it commits, since its write reached the shard as the installer.

create function weir.find_allowance(owner text, bucket text default 'default')
returns setof weir.credit_allowances
language plpgsql stable security definer set search_path = pg_catalog, pg_temp as $$
declare
  v_owner text collate "C" := weir_private.valid_key('owner', owner);
  v_bucket text collate "C" := weir_private.bucket_or_default(bucket);
begin
  return query select * from weir.credit_allowances v
  where v.owner = v_owner and v.bucket = v_bucket;
end
$$;

comment on function weir.find_allowance is 'A bucket''s row of weir.credit_allowances, if any.';

create function weir.list_budgets(owner text, bucket text default 'default')
returns setof weir.credit_budgets
language plpgsql stable security definer set search_path = pg_catalog, pg_temp as $$
declare
  v_owner text collate "C" := weir_private.valid_key('owner', owner);
  v_bucket text collate "C" := weir_private.bucket_or_default(bucket);
begin
  return query select * from weir.credit_budgets v
  where v.owner = v_owner and v.bucket = v_bucket;
end
$$;

comment on function weir.list_budgets is 'A bucket''s rows of weir.credit_budgets.';

create function weir.list_grants(owner text, bucket text default 'default')
returns setof weir.credit_grants
language plpgsql stable security definer set search_path = pg_catalog, pg_temp as $$
declare
  v_owner text collate "C" := weir_private.valid_key('owner', owner);
  v_bucket text collate "C" := weir_private.bucket_or_default(bucket);
begin
  return query
  select v_owner, a.entry_id, a.bucket collate "C", a.amount, a.remaining, a.expires_at,
         a.description, a.metadata, a.created_at, a.priority, a.category, a.starts_at
  from weir_private.additions_of(v_owner, v_bucket) a;
end
$$;

comment on function weir.list_grants is 'A bucket''s rows of weir.credit_grants.';

create function weir.list_draws(owner text, entry_id bigint)
returns setof weir.credit_draws
language plpgsql stable security definer set search_path = pg_catalog, pg_temp as $$
declare
  v_owner text collate "C" := weir_private.valid_key('owner', owner);
begin
  return query select * from weir.credit_draws v
  where v.owner = v_owner and v.entry_id = list_draws.entry_id;
end
$$;

comment on function weir.list_draws is 'An entry''s rows of weir.credit_draws.';

create function weir.find_request(owner text, idempotency_key text)
returns setof weir.credit_requests
language plpgsql stable security definer set search_path = pg_catalog, pg_temp as $$
declare
  v_owner text collate "C" := weir_private.valid_key('owner', owner);
begin
  return query select * from weir.credit_requests v
  where v.owner = v_owner and v.idempotency_key = find_request.idempotency_key;
end
$$;

comment on function weir.find_request is 'A key''s row of weir.credit_requests, if any.';

create function weir.find_subscription(owner text) returns setof weir.subscriptions
language plpgsql stable security definer set search_path = pg_catalog, pg_temp as $$
declare
  v_owner text collate "C" := weir_private.valid_key('owner', owner);
begin
  return query select * from weir.subscriptions v where v.owner = v_owner;
end
$$;

comment on function weir.find_subscription is 'An owner''s row of weir.subscriptions, if any.';

create function weir.list_unpaid_usage(
  owner text, bucket text default 'default', after_hold bigint default null,
  max_rows integer default 100
) returns setof weir.unpaid_usage
language plpgsql stable security definer set search_path = pg_catalog, pg_temp as $$
declare
  v_owner text collate "C" := weir_private.valid_key('owner', owner);
  v_bucket text collate "C" := weir_private.bucket_or_default(bucket);
  v_max bigint := weir_private.valid_number('max_rows', coalesce(max_rows, 100), 1, 10000);
begin
  return query select * from weir.unpaid_usage v
  where v.owner = v_owner and v.bucket = v_bucket and v.hold_id > coalesce(after_hold, 0)
  order by v.hold_id limit v_max;
end
$$;

comment on function weir.list_unpaid_usage is
'A page of a bucket''s rows of weir.unpaid_usage, oldest first.';
