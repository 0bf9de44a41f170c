-- Checks what every write may have besides its amount. Returns true or raises.
create function weir_private.valid_notes(description text, metadata jsonb, idempotency_key text)
returns boolean language sql
return (description is null
        or weir_private.valid_text('description', description, 1000) is not null)
  and (metadata is null or weir_private.valid_document('metadata', metadata, 16384) is not null)
  and (idempotency_key is null
       or weir_private.valid_key('idempotency_key', idempotency_key) is not null);

-- Raises if the notes or the spender are bad, or if `caller` asks for an overdraft without the
-- manage level. Returns the spender as it is stored.
create function weir_private.check_write(
  description text, metadata jsonb, idempotency_key text, allow_overdraft boolean, spender text[],
  caller name
) returns text[] language plpgsql as $$
begin
  if weir_private.valid_notes(description, metadata, idempotency_key) and allow_overdraft then
    perform weir_private.require_manage(caller, 'allow an overdraft');
  end if;
  return case when spender is not null then weir_private.valid_spender(spender) end;
end
$$;

-- Moves all of the entry being posted to or from one grant, a new one if it has `expires_at`. What
-- goes to a grant first repays any debt.
create function weir_private.post_to_grant(
  account weir_private.account, change bigint, grant_id bigint, expires_at timestamptz
) returns void language plpgsql as $$
begin
  if expires_at is not null then
    grant_id := account.next_id;
    perform weir_private.open_grant(account.owner, account.bucket, grant_id, expires_at);
  end if;
  perform weir_private.record_draw(account.owner, account.next_id, grant_id, change);
  if change > 0 and account.balance < change then
    perform weir_private.cover_debt(
      account.owner, account.bucket, account.next_id, account.balance);
  end if;
end
$$;

-- Writes what the account has only summed so far.
create function weir_private.save_account(account weir_private.account) returns weir_private.account
language sql
return case
  when (account).spent is null then
    case when (account).drawn is null then account else weir_private.save_draws(account) end
  when (account).drawn is null then weir_private.save_spending(account)
  else weir_private.save_spending(weir_private.save_draws(account))
end;

-- The writer of the ledger, but for post_run's plain runs of deductions. Appends an entry to an
-- open account, with all that follows from it: a subtotal, the draws on grants, and the counts of
-- budgets. It asks nobody: denials_of decides, and credit_accepted checks for overflow. With
-- `expires_at` the entry opens a grant, and with `grant_id` all of it goes to or from that one.
-- Returns the account as the entry leaves it.
create function weir_private.post_entry(
  account weir_private.account,
  kind text,
  change bigint,
  description text default null,
  metadata jsonb default null,
  spender text[] default null,
  expires_at timestamptz default null,
  refers_to bigint default null,
  other_owner text default null,
  grant_id bigint default null,
  occurred_at timestamptz default null
) returns weir_private.account language plpgsql as $$
begin
  if weir_private.grants_are_lost() then
    perform weir_private.require_installer();
  end if;
  account.balance := account.balance + change;
  account.available := account.available + change;
  insert into weir_private.credit_entries (
    entry_id, amount, created_at, owner, bucket, kind, description, metadata,
    expires_at, refers_to, other_owner, spender, occurred_at)
  values (
    account.next_id, change, account.at, account.owner, account.bucket, kind, description, metadata,
    expires_at, refers_to, other_owner, spender, occurred_at);

  account.uncovered := account.uncovered + 1;
  if account.uncovered >= weir_private.subtotal_spacing() then
    insert into weir_private.credit_subtotals (entry_id, created_at, balance, owner, bucket)
    values (account.next_id, account.at, account.balance, account.owner, account.bucket);
    account.uncovered := 0;
  end if;

  if not (grant_id, expires_at) is null then
    perform weir_private.post_to_grant(account, change, grant_id, expires_at);
  elsif account.has_grants then
    if change < 0 and kind not in ('transfer', 'revoke') then
      account := weir_private.pay_from_grants(account, -change);
    end if;
  end if;
  if account.rules is not null then
    if weir_private.has_rule(account.rules, 'watches') and not weir_private.may_be_offset(kind) then
      perform weir_private.check_watches(
        account.owner, account.bucket, account.balance, account.at);
    end if;
    if weir_private.has_rule(account.rules, 'budgets') and weir_private.is_spending(kind, change)
    then
      if account.defers then
        account.spent := weir_private.add_spending(account.spent, spender, -change::numeric);
      else
        perform weir_private.count_spending(account, weir_private.paths_of(spender), -change);
      end if;
    end if;
  end if;
  account.next_id := account.next_id + 1;
  if (account.drawn, account.spent) is null then
    return account;
  -- The sums are copied with each entry, so even a batch saves them before they grow large.
  elsif account.defers and (pg_column_size(account.spent) > 2000) is not true then
    return account;
  end if;
  return weir_private.save_account(account);
end
$$;

-- One of the owner's entries. Raises unknown_entry if there is none.
create function weir_private.find_entry(owner text, entry_id bigint)
returns weir_private.credit_entries language plpgsql as $$
declare
  v_entry weir_private.credit_entries;
begin
  entry_id := weir_private.valid_number('entry_id', entry_id, 1);
  select * into v_entry from weir_private.credit_entries e
  where e.owner = find_entry.owner and e.entry_id = find_entry.entry_id;
  if not found then
    perform weir_private.bad_argument(
      'unknown_entry', format('%s has no entry %s', weir_private.quoted(owner), entry_id));
  end if;
  return v_entry;
end
$$;

create view weir.credit_entries as
select
  entry_id, owner, bucket, amount, kind, description, metadata, created_at,
  expires_at, refers_to, other_owner, spender, occurred_at
from weir_private.credit_entries;

comment on view weir.credit_entries is
'The ledger. `kind` is add, deduct, modify, set, capture, refund, revoke, transfer, allowance or
expiry. `refers_to` is the hold captured, the deduction refunded, the addition that was revoked,
adjusted or expired, or the entry of `other_owner` in a transfer. `occurred_at` is set for work
that was billed after the fact.';
