-- Every change takes one path: open_account locks and reads, denials_of decides, and post_entry
-- writes. The account is the value that passes between them.

-- All that a decision needs to know about one bucket of one owner.
create type weir_private.account as (
  owner text collate "C",
  bucket text collate "C",
  next_id bigint,          -- for the next entry or hold; null if the owner is not locked
  at timestamptz,          -- this call's time, never before the owner's last entry
  balance bigint,
  available bigint,        -- the balance less open holds
  minimum_balance bigint,
  allow_overdraft boolean,
  uncovered bigint,        -- entries since the last subtotal
  has_grants boolean,      -- true if the bucket has ever had one
  rules jsonb,             -- see note_rule
  -- The grant that is being spent, and how much of it is free. Null before the first; 0 after all.
  grant_id bigint,
  grant_expires_at timestamptz,
  grant_free bigint,
  -- A transaction that updates one row again and again finds it more slowly each time. So a batch
  -- `defers` those updates: it sums them here, until save_account.
  defers boolean,
  drawn bigint,            -- from that grant
  spent jsonb              -- by path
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

-- The account as the tables have it, with nothing taken off for what is due. `lock_row` says which
-- lookups can be left out.
create function weir_private.stored_account(
  lock_row weir_private.credit_owners, bucket text, next_id bigint, now timestamptz
) returns weir_private.account language plpgsql stable as $$
declare
  v_account weir_private.account;
  v_last weir_private.credit_subtotals;
  v_has_defaults boolean;
begin
  select * into v_last from weir_private.last_subtotal(lock_row.owner, bucket);
  select (coalesce(v_last.balance, 0) + coalesce(sum(e.amount), 0))::bigint, count(*),
         max(e.created_at) filter (where e.entry_id = next_id - 1),
         lock_row.owner, stored_account.bucket, next_id, 0::bigint, false,
         exists (select from weir_private.default_guards())
  into v_account.balance, v_account.uncovered, v_account.at, v_account.owner,
       v_account.bucket, v_account.next_id, v_account.minimum_balance, v_account.allow_overdraft,
       v_has_defaults
  from weir_private.entries_after(lock_row.owner, bucket, v_last.created_at, v_last.entry_id) e;
  if v_account.at is null then  -- the owner's last entry is a subtotal's, or in another bucket
    v_account.at := case when v_last.entry_id = next_id - 1 then v_last.created_at
                         else weir_private.last_entry_time(lock_row.owner) end;
  end if;
  v_account.at := greatest(now, v_account.at);
  v_account.available := v_account.balance;
  if lock_row.extras_in is not null then
    v_account.has_grants := bucket = any (lock_row.extras_in);
  end if;
  if lock_row.rules is null and not v_has_defaults then
    return v_account;
  end if;

  v_account.rules := lock_row.rules -> bucket;
  -- An entry was written while the clock was far ahead. Budgets then go by the clock.
  if v_account.at > now + interval '1 minute' then
    v_account.rules := v_account.rules || '["ahead"]';
  end if;
  if weir_private.has_rule(v_account.rules, 'holds') then
    select (v_account.balance - coalesce(sum(h.amount), 0))::bigint into v_account.available
    from weir_private.credit_holds h
    where h.owner = lock_row.owner and h.bucket = stored_account.bucket
      and h.captured is null and h.expires_at > v_account.at;
  end if;
  if v_has_defaults or weir_private.has_rule(v_account.rules, 'settings') then
    select g.minimum_balance, g.allow_overdraft
    into v_account.minimum_balance, v_account.allow_overdraft
    from weir_private.guard_of(lock_row.owner, bucket) g;
  end if;
  return v_account;
end
$$;

-- Locks the owner, records what has expired or renewed, bills the reports that are due, takes `ids`
-- new ids, and reads the account. Every write starts here.
create function weir_private.open_account(owner text, bucket text, ids bigint default 1)
returns weir_private.account language plpgsql as $$
declare
  v_row weir_private.credit_owners;
  v_now timestamptz;
begin
  if weir_private.grants_are_lost() then
    perform weir_private.require_installer();
  end if;
  loop
    update weir_private.credit_owners o set version = o.version + ids
    where o.owner = open_account.owner returning * into v_row;
    if not found then
      perform weir_private.lock_owner(owner, ids => 0);
      continue;
    end if;

    v_now := coalesce(v_now, weir_private.now());
    if v_row.due_at <= v_now then
      perform weir_private.lock_owner(owner, -ids);  -- Readers have seen those ids on due entries.
      perform weir_private.catch_up(owner, v_now);
    else
      -- Their entries take later ids, so the call then takes new ones, to keep ids in ledger order.
      exit when (v_row.rules @? '$.*[*] ? (@ == "holds")') is not true;
      perform from weir_private.usage_reports r where r.owner = v_row.owner and r.due_at <= v_now;
      exit when not found or not weir_private.bill_due_reports(owner, v_now);
    end if;
  end loop;
  return weir_private.stored_account(v_row, bucket, v_row.version - ids + 1, v_now);
end
$$;

-- The same account for a reader: one snapshot, no lock, no write.
create function weir_private.view_account(owner text, bucket text, now timestamptz)
returns weir_private.account language plpgsql stable as $$
declare
  v_row weir_private.credit_owners;
  v_account weir_private.account;
  v_due bigint;
begin
  select * into v_row from weir_private.credit_owners o where o.owner = view_account.owner;
  v_row.owner := owner;
  v_account := weir_private.stored_account(v_row, bucket, null, now);

  if v_row.due_at <= now then
    v_due := weir_private.due_change(owner, bucket, now);
    v_account.balance := v_account.balance + v_due;
    v_account.available := v_account.available + v_due;
  end if;
  return v_account;
end
$$;
