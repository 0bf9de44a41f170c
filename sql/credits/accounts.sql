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
  has_grants boolean       -- false only if this bucket has no live grant
);

create function weir_private.bucket_or_default(bucket text) returns text
language sql immutable
return case when bucket is null then 'default' else weir_private.valid_name('bucket', bucket) end;

-- When the owner's last entry, in any bucket, was made; null if there is none. Asked for the time
-- alone, the planner would sort all the owner's entries in credit_entries_in_order, since that
-- spares it the table. Asked for the whole row, it takes the last one from the primary key.
create function weir_private.last_entry_time(owner text) returns timestamptz
language plpgsql stable as $$
declare
  v_last weir_private.credit_entries;
begin
  select * into v_last from weir_private.credit_entries e
  where e.owner = last_entry_time.owner order by e.entry_id desc limit 1;
  return v_last.created_at;
end
$$;

-- The account as the tables have it, with due expiries still in the balance.
create function weir_private.stored_account(
  owner text, bucket text, next_id bigint, now timestamptz
) returns weir_private.account language plpgsql stable as $$
declare
  v_account weir_private.account;
begin
  select stored_account.owner, stored_account.bucket, next_id,
         greatest(now, weir_private.last_entry_time(stored_account.owner)),
         ledger.balance,
         (ledger.balance - (
           select coalesce(sum(h.amount), 0) from weir_private.credit_holds h
           where h.owner = stored_account.owner and h.bucket = stored_account.bucket
             and h.captured is null and h.expires_at > now))::bigint,
         guard.minimum_balance, guard.allow_overdraft, ledger.uncovered,
         exists (select from weir_private.credit_grants g
                 where g.owner = stored_account.owner and g.live)
  into v_account.owner, v_account.bucket, v_account.next_id, v_account.at, v_account.balance,
       v_account.available, v_account.minimum_balance, v_account.allow_overdraft,
       v_account.uncovered, v_account.has_grants
  from weir_private.ledger_sum(owner, bucket) ledger, weir_private.guard_of(owner, bucket) guard;
  return v_account;
end
$$;

-- Records what has expired, and reads the account of an owner who is locked. Expiry entries take
-- ids after `next_id`, so the call then gets `ids` new ones, which keeps ids in ledger order.
create function weir_private.settled_account(owner text, bucket text, next_id bigint, ids bigint)
returns weir_private.account language plpgsql as $$
declare
  v_now timestamptz := weir_private.now();
  v_account weir_private.account;
begin
  v_account := weir_private.stored_account(owner, bucket, next_id, v_now);

  if v_account.has_grants then
    if weir_private.record_expiries(owner, weir_private.last_entry_time(owner), v_now) then
      next_id := weir_private.lock_owner(owner, ids);
      v_account := weir_private.stored_account(owner, bucket, next_id, v_now);
    end if;
  end if;
  return v_account;
end
$$;

-- Locks the owner, takes `ids` new ids, and reads the account. Every write starts here. A bucket
-- that never had a hold, a grant or its own settings skips the lookups of those.
create function weir_private.open_account(owner text, bucket text, ids bigint default 1)
returns weir_private.account language plpgsql as $$
declare
  v_id bigint;
  v_now timestamptz;
  v_extras_in text[];
  v_is_plain boolean;
  v_has_defaults boolean;
  v_last weir_private.credit_subtotals;
  v_account weir_private.account;
begin
  update weir_private.credit_owners o set version = o.version + ids
  where o.owner = open_account.owner
  returning o.version - ids + 1, weir_private.now(), o.extras_in, o.extras_in is null,
            exists (select from weir_private.credit_defaults)
  into v_id, v_now, v_extras_in, v_is_plain, v_has_defaults;
  if not v_is_plain and bucket <> all (v_extras_in) then
    perform from weir_private.credit_grants g
    where g.owner = open_account.owner and g.live and g.expires_at <= v_now limit 1;
    v_is_plain := not found;  -- what has expired in any bucket must be recorded first
  end if;
  if v_is_plain is not true then
    return weir_private.settled_account(
      owner, bucket, coalesce(v_id, weir_private.lock_owner(owner, ids)), ids);
  end if;

  select * into v_last from weir_private.subtotals(owner, bucket) limit 1;
  select (coalesce(v_last.balance, 0) + coalesce(sum(e.amount), 0))::bigint, count(*),
         coalesce(max(e.entry_id), v_last.entry_id), coalesce(max(e.created_at), v_last.created_at)
  into v_account.balance, v_account.uncovered, v_last.entry_id, v_last.created_at
  from weir_private.entries_after(owner, bucket, v_last.created_at, v_last.entry_id) e;
  if v_last.entry_id is distinct from v_id - 1 then  -- another bucket may have a later entry
    v_last.created_at := weir_private.last_entry_time(owner);
  end if;

  v_account.owner := owner;
  v_account.bucket := bucket;
  v_account.next_id := v_id;
  v_account.at := greatest(v_now, v_last.created_at);
  v_account.available := v_account.balance;
  v_account.has_grants := false;
  if v_has_defaults then
    select g.minimum_balance, g.allow_overdraft
    into v_account.minimum_balance, v_account.allow_overdraft
    from weir_private.guard_of(owner, bucket) g;
  else
    v_account.minimum_balance := 0;
    v_account.allow_overdraft := false;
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
  v_account := weir_private.stored_account(owner, bucket, null, now);

  if v_account.has_grants then
    select coalesce(sum(d.amount), 0) into v_expired
    from weir_private.due_expiries(owner, now) d where d.bucket = v_account.bucket;
    v_account.balance := v_account.balance - v_expired;
    v_account.available := v_account.available - v_expired;
  end if;
  return v_account;
end
$$;

-- Records the owner's due expiries, and returns the bucket's balance. A refund or the end of a hold
-- can free credit in a grant that is past its date, and that expires in the same call.
create function weir_private.balance_after_expiries(account weir_private.account) returns bigint
language plpgsql as $$
begin
  perform weir_private.record_expiries(account.owner, account.at, account.at);
  return (select balance from weir_private.ledger_sum(account.owner, account.bucket));
end
$$;
