-- All that a decision needs to know about one bucket of one owner.
create type weir_private.account as (
  owner text collate "C",
  bucket text collate "C",
  next_id bigint,          -- for this call's entry or hold; null if the owner is not locked
  at timestamptz,          -- this call's time, never before the owner's last entry
  balance bigint,
  available bigint,        -- the balance less open holds
  minimum_balance bigint,
  allow_overdraft boolean,
  uncovered bigint,        -- entries since the last subtotal
  has_grants boolean       -- in any of the owner's buckets
);

create function weir_private.bucket_or_default(bucket text) returns text
language sql immutable
return case when bucket is null then 'default' else weir_private.valid_name('bucket', bucket) end;

create function weir_private.last_entry(owner text) returns setof weir_private.credit_entries
language sql stable as $$
  select * from weir_private.credit_entries e
  where e.owner = last_entry.owner order by e.entry_id desc limit 1
$$;

-- The account as the tables have it, with due expiries still in the balance.
create function weir_private.stored_account(
  owner text, bucket text, next_id bigint, now timestamptz
) returns setof weir_private.account language sql stable as $$
  select stored_account.owner, stored_account.bucket, next_id,
         greatest(now, (select created_at from weir_private.last_entry(stored_account.owner))),
         ledger.balance,
         (ledger.balance - (
           select coalesce(sum(h.amount), 0) from weir_private.credit_holds h
           where h.owner = stored_account.owner and h.bucket = stored_account.bucket
             and h.captured is null and h.expires_at > now))::bigint,
         coalesce(own.minimum_balance, shared.minimum_balance, everyone.minimum_balance, 0),
         coalesce(own.allow_overdraft, shared.allow_overdraft, everyone.allow_overdraft, false),
         ledger.uncovered,
         exists (select from weir_private.credit_grants g
                 where g.owner = stored_account.owner and g.live)
  from weir_private.ledger_sum(owner, bucket) ledger
  left join weir_private.credit_owner_settings own
    on own.owner = stored_account.owner and own.bucket = stored_account.bucket
  left join weir_private.credit_defaults shared on shared.bucket = stored_account.bucket
  left join weir_private.credit_defaults everyone on everyone.bucket = ''
$$;

-- Locks the owner, records what has expired, and reads the account. Every write starts here.
create function weir_private.open_account(owner text, bucket text, ids bigint default 1)
returns weir_private.account language plpgsql as $$
declare
  v_id bigint := weir_private.lock_owner(owner, ids);
  v_now timestamptz := weir_private.now();
  v_account weir_private.account;
begin
  select * into v_account from weir_private.stored_account(owner, bucket, v_id, v_now);

  if v_account.has_grants then
    if weir_private.record_expiries(
      owner, (select created_at from weir_private.last_entry(owner)), v_now
    ) then
      v_id := weir_private.lock_owner(owner, ids);
      select * into v_account from weir_private.stored_account(owner, bucket, v_id, v_now);
    end if;
  end if;
  return v_account;
end
$$;

-- The same account for a reader: one snapshot, no lock, no write.
create function weir_private.view_account(owner text, bucket text, now timestamptz)
returns weir_private.account language plpgsql stable as $$
declare
  v_account weir_private.account;
  v_expired bigint;
begin
  select * into v_account from weir_private.stored_account(owner, bucket, null, now);

  if v_account.has_grants then
    select coalesce(sum(d.amount), 0) into v_expired
    from weir_private.due_expiries(owner, now) d where d.bucket = v_account.bucket;
    v_account.balance := v_account.balance - v_expired;
    v_account.available := v_account.available - v_expired;
  end if;
  return v_account;
end
$$;

-- For writes that can leave credit in a grant past its date: it expires in the same call.
create function weir_private.balance_after_expiries(account weir_private.account) returns bigint
language plpgsql as $$
begin
  perform weir_private.record_expiries(account.owner, account.at, account.at);
  return (select balance from weir_private.ledger_sum(account.owner, account.bucket));
end
$$;
