-- The settings that belong to no owner.
create function weir_private.default_guards() returns setof weir_private.credit_defaults
language sql stable as $$ select * from weir_private.credit_defaults $$;

-- The guard's settings for one bucket of one owner, as one row. The most specific setting wins.
create function weir_private.guard_of(owner text, bucket text)
returns table (minimum_balance bigint, allow_overdraft boolean) language sql stable as $$
  select coalesce(own.minimum_balance, shared.minimum_balance, everyone.minimum_balance, 0),
         coalesce(own.allow_overdraft, shared.allow_overdraft, everyone.allow_overdraft, false)
  from (select) nothing
  left join weir_private.credit_owner_settings own
    on own.owner = guard_of.owner and own.bucket = guard_of.bucket
  left join weir_private.credit_defaults shared on shared.bucket = guard_of.bucket
  left join weir_private.credit_defaults everyone on everyone.bucket = ''
$$;

-- A null leaves a setting as it was if it is to be kept, and otherwise removes it.
create function weir_private.configure_owner(
  owner text, bucket text, minimum bigint, keeps_minimum boolean, overdraft boolean,
  keeps_overdraft boolean
) returns void language plpgsql as $$
begin
  perform weir_private.lock_owner(owner, ids => 0);
  perform weir_private.note_rule(owner, bucket, 'settings', true);
  insert into weir_private.credit_owner_settings as s
    (owner, bucket, minimum_balance, allow_overdraft)
  values (owner, bucket, minimum, overdraft)
  on conflict on constraint credit_owner_settings_pkey do update set
    minimum_balance =
      coalesce(excluded.minimum_balance, case when keeps_minimum then s.minimum_balance end),
    allow_overdraft =
      coalesce(excluded.allow_overdraft, case when keeps_overdraft then s.allow_overdraft end);
end
$$;

create function weir.configure_credits(
  minimum_balance bigint default null,
  allow_overdraft boolean default null,
  bucket text default null,
  owner text default null,
  unset text[] default null
) returns void language plpgsql set search_path = pg_catalog, pg_temp as $$
declare
  v_keep_minimum boolean := not coalesce('minimum_balance' = any (unset), false);
  v_keep_overdraft boolean := not coalesce('allow_overdraft' = any (unset), false);
begin
  if not unset <@ array['minimum_balance', 'allow_overdraft'] then
    perform weir_private.bad_argument(
      'unknown_setting', 'unset takes the names minimum_balance and allow_overdraft');
  end if;

  if owner is null then
    bucket := case when bucket is null then '' else weir_private.valid_name('bucket', bucket) end;
    insert into weir_private.credit_defaults as s (bucket, minimum_balance, allow_overdraft)
    values (bucket, minimum_balance, allow_overdraft)
    on conflict on constraint credit_defaults_pkey do update set
      minimum_balance =
        coalesce(excluded.minimum_balance, case when v_keep_minimum then s.minimum_balance end),
      allow_overdraft =
        coalesce(excluded.allow_overdraft, case when v_keep_overdraft then s.allow_overdraft end);
  else
    perform weir_private.configure_owner(
      weir_private.valid_key('owner', owner) collate "C", weir_private.bucket_or_default(bucket),
      minimum_balance, v_keep_minimum, allow_overdraft, v_keep_overdraft);
  end if;
end
$$;

comment on function weir.configure_credits is
'Sets the overdraft guard for everyone, for a bucket, or for an owner''s bucket; the most specific
setting wins. What is left out stays as it was. `unset` names the settings to remove.';

create function weir.set_minimum_balance(
  owner text, minimum_balance bigint, bucket text default 'default'
) returns void language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
begin
  perform weir.configure_credits(
    minimum_balance, bucket => bucket, owner => weir_private.valid_key('owner', owner),
    unset => '{minimum_balance}');
end
$$;

comment on function weir.set_minimum_balance is
'Sets how low one owner''s bucket may go; a negative minimum is a line of credit. Null removes it,
so that the bucket''s or everyone''s applies again.';

-- For the view. Citus reads a table that every node has with the rights of the role that asked.
create function weir_private.read_defaults()
returns table (bucket text, minimum_balance bigint, allow_overdraft boolean)
language sql stable security definer set search_path = pg_catalog, pg_temp as $$
  select d.bucket, d.minimum_balance, d.allow_overdraft from weir_private.credit_defaults d
$$;

create view weir.credit_settings as
select null as owner, nullif(bucket collate "C", '') as bucket, minimum_balance, allow_overdraft
from weir_private.read_defaults()
where minimum_balance is not null or allow_overdraft is not null
union all
select owner, bucket, minimum_balance, allow_overdraft
from weir_private.credit_owner_settings
where minimum_balance is not null or allow_overdraft is not null;

comment on view weir.credit_settings is
'What weir.configure_credits has set. A null owner or bucket means all of them.';
