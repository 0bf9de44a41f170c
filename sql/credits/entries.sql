-- Checks what every write may carry besides its amount. Returns true or raises.
create function weir_private.valid_notes(description text, metadata jsonb, idempotency_key text)
returns boolean language sql
return (description is null
        or weir_private.valid_text('description', description, 1000) is not null)
  and (metadata is null or weir_private.valid_document('metadata', metadata, 16384) is not null)
  and (idempotency_key is null
       or weir_private.valid_key('idempotency_key', idempotency_key) is not null);

-- Raises if the notes are bad, or if `caller` asks for an overdraft without the manage level.
create function weir_private.check_write(
  description text, metadata jsonb, idempotency_key text, allow_overdraft boolean, caller name
) returns void language plpgsql as $$
begin
  if weir_private.valid_notes(description, metadata, idempotency_key) and allow_overdraft then
    perform weir_private.require_manage(caller, 'allow an overdraft');
  end if;
end
$$;

-- Appends one entry to an open account, and a subtotal if one is due. It neither asks the guard nor
-- draws on grants; the caller does both.
create function weir_private.append_entry(
  account weir_private.account,
  kind text,
  change bigint,
  description text,
  metadata jsonb,
  expires_at timestamptz default null,
  refers_to bigint default null,
  other_owner text default null
) returns weir.credit_result language plpgsql as $$
declare
  v_result weir.credit_result := weir_private.credit_accepted(account, change, account.next_id);
begin
  insert into weir_private.credit_entries (
    entry_id, amount, created_at, owner, bucket, kind, description, metadata,
    expires_at, refers_to, other_owner)
  values (
    account.next_id, change, account.at, account.owner, account.bucket, kind, description, metadata,
    expires_at, refers_to, other_owner);

  if account.uncovered >= weir_private.subtotal_spacing() - 1 then
    insert into weir_private.credit_subtotals (entry_id, created_at, balance, owner, bucket)
    values (account.next_id, account.at, v_result.balance, account.owner, account.bucket);
  end if;
  return v_result;
end
$$;

-- Appends an addition that expires, and opens its grant, which first repays any debt.
create function weir_private.append_grant(
  account weir_private.account, amount bigint, description text, metadata jsonb,
  expires_at timestamptz
) returns weir.credit_result language plpgsql as $$
declare
  v_result weir.credit_result;
begin
  expires_at := weir_private.valid_future('expires_at', expires_at, account.at);
  v_result := weir_private.append_entry(account, 'add', amount, description, metadata, expires_at);
  perform weir_private.open_grant(
    account.owner, account.bucket, account.next_id, amount, expires_at);
  if account.balance < 0 then
    perform weir_private.cover_debt(
      account.owner, account.bucket, account.next_id, v_result.balance, account.at);
  end if;
  return v_result;
end
$$;

-- Pays for the entry just appended out of the grants, soonest expiry first.
create function weir_private.spend_grants(account weir_private.account, balance bigint)
returns void language plpgsql as $$
begin
  perform weir_private.draw_on_grants(account.owner, account.bucket, account.next_id, account.at);
  if account.available < account.balance then  -- only holds keep a draw from reaching every grant
    perform weir_private.cover_debt(
      account.owner, account.bucket, account.next_id, balance, account.at);
  end if;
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
  expires_at, refers_to, other_owner
from weir_private.credit_entries;

comment on view weir.credit_entries is
'The ledger. `kind` is add, deduct, modify, set, capture, refund, revoke, transfer or expiry.
`refers_to` is the hold captured, the deduction refunded, the addition that was revoked or expired,
or the entry of `other_owner` in a transfer.';
