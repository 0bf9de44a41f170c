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

-- The columns that few entries have.
create type weir_private.entry_extras as (
  expires_at timestamptz,
  occurred_at timestamptz,
  counts_at timestamptz,
  category text,
  rolled_over bigint
);

create function weir_private.new_extras(
  expires_at timestamptz default null, occurred_at timestamptz default null,
  counts_at timestamptz default null, category text default null, rolled_over bigint default null
) returns weir_private.entry_extras language sql immutable
return row(expires_at, occurred_at, counts_at, category, rolled_over);

-- Writes what the account has only summed so far.
create function weir_private.save_account(account weir_private.account) returns weir_private.account
language sql
return case
  when (account).spent is null then
    case when (account).drawn is null then account else weir_private.save_draws(account) end
  when (account).drawn is null then weir_private.save_spending(account)
  else weir_private.save_spending(weir_private.save_draws(account))
end;

-- Shows the entry being posted to the bucket's watches and budgets.
create function weir_private.apply_rules(
  account weir_private.account, kind text, change bigint, spender text[], counts_at timestamptz
) returns weir_private.account language plpgsql as $$
begin
  if weir_private.has_rule(account.rules, 'watches') and not weir_private.may_be_offset(kind) then
    perform weir_private.check_watches(account.owner, account.bucket, account.balance, account.at);
  end if;
  if weir_private.has_rule(account.rules, 'budgets') and weir_private.is_spending(kind, change) then
    if weir_private.has_rule(account.rules, 'planned_budgets') then
      perform weir_private.add_budget(b) from weir_private.unopened_budgets(account, spender) b;
    end if;
    if account.defers and counts_at is null then
      account.spent := weir_private.add_spending(account.spent, spender, -change::numeric);
    else
      perform weir_private.count_spending(
        account, weir_private.paths_of(spender), -change, counts_at);
    end if;
  end if;
  if weir_private.has_rule(account.rules, 'allowance_watches')
     and not weir_private.may_be_offset(kind) then
    account := weir_private.save_account(account);
    perform weir_private.check_allowance_watches(account.owner, account.bucket);
  end if;
  return account;
end
$$;

-- The writer of the ledger, but for post_run's plain runs of deductions. Appends an entry to an
-- open account, with all that follows from it: the entries that fund it, a subtotal, the draws on
-- grants, and the counts of budgets. It asks nobody: denials_of decides, and credit_accepted checks
-- for overflow. With `grant_id`, all of the entry goes to or from that grant. Returns the account
-- as the entry leaves it, so the entry's id is the one before its next.
create function weir_private.post_entry(
  account weir_private.account,
  kind text,
  change bigint,
  description text default null,
  metadata jsonb default null,
  spender text[] default null,
  refers_to bigint default null,
  other_owner text default null,
  grant_id bigint default null,
  extras weir_private.entry_extras default null
) returns weir_private.account language plpgsql as $$
declare
  v_funded bigint;
begin
  if weir_private.grants_are_lost() then
    perform weir_private.require_installer();
  end if;
  if account.rules ?| '{overage,ahead}' or not extras is null then
    if weir_private.is_spending(kind, change) then
      v_funded := account.balance;
      account := weir_private.fund_spend(account, kind, -change, spender, extras.occurred_at);
      v_funded := account.balance - v_funded;
      if weir_private.has_rule(account.rules, 'ahead') then
        extras.counts_at := least(extras.counts_at, weir_private.now());
      end if;
    end if;
    if extras.counts_at is not null then
      perform weir_private.note_late_entry(account, extras.counts_at);
    end if;
  end if;

  account.balance := account.balance + change;
  account.available := account.available + change;
  insert into weir_private.credit_entries (
    entry_id, amount, created_at, owner, bucket, kind, description, metadata, refers_to,
    other_owner, spender, expires_at, occurred_at, counts_at, category, rolled_over)
  values (
    account.next_id, change, account.at, account.owner, account.bucket, kind, description, metadata,
    refers_to, other_owner, spender, extras.expires_at, extras.occurred_at, extras.counts_at,
    extras.category, extras.rolled_over);

  account.uncovered := account.uncovered + 1;
  if account.uncovered >= weir_private.subtotal_spacing() then
    insert into weir_private.credit_subtotals (entry_id, created_at, balance, owner, bucket)
    values (account.next_id, account.at, account.balance, account.owner, account.bucket);
    account.uncovered := 0;
  end if;

  if grant_id is not null then
    perform weir_private.record_draw(account.owner, account.next_id, grant_id, change);
  elsif account.has_grants then
    if change + coalesce(v_funded, 0) < 0 and kind not in ('revoke', 'expiry', 'overage') then
      account := weir_private.pay_from_grants(
        account, -change - coalesce(v_funded, 0), lasting_only => kind = 'transfer');
    end if;
  end if;
  if account.rules not in ('[]', '["holds"]') then
    account := weir_private.apply_rules(account, kind, change, spender, extras.counts_at);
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

-- The result with the id and the balance of the entry that post_entry has left the account after.
create function weir_private.as_posted(result weir.credit_result, account weir_private.account)
returns weir.credit_result language plpgsql immutable as $$
begin
  result.entry_id := account.next_id - 1;
  result.balance := account.balance;
  return result;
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
