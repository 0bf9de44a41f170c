-- The addition with this id, or the one that this scheduled addition became. Raises if it is none.
create function weir_private.find_addition(owner text, entry_id bigint)
returns weir_private.credit_entries language plpgsql as $$
declare
  v_entry weir_private.credit_entries;
begin
  select * into v_entry from weir_private.credit_entries e
  where e.owner = find_addition.owner and e.refers_to = find_addition.entry_id and e.kind = 'add';
  if not found then
    v_entry := weir_private.find_entry(owner, entry_id);
  end if;
  if not weir_private.is_addition(v_entry.kind, v_entry.amount, v_entry.refers_to) then
    perform weir_private.bad_argument(
      'not_an_addition', format('entry %s is not an addition, so it cannot be revoked', entry_id));
  end if;
  return v_entry;
end
$$;

-- The amount to revoke: by default `most`, and never more.
create function weir_private.valid_revocation(
  bucket text, entry_id bigint, amount bigint, most bigint
) returns bigint language plpgsql as $$
begin
  if amount > most then
    perform weir_private.bad_argument(
      'revocation_too_large',
      format('only %s is left of entry %s',
             weir_private.amount_text(weir_private.find_currency(bucket), most), entry_id),
      jsonb_build_object('remaining', most));
  end if;
  return coalesce(amount, most);
end
$$;

-- Lowers an addition that has not started. The balance never had it.
create function weir_private.revoke_scheduled(
  addition weir_private.scheduled_credits, amount bigint
) returns weir.credit_result language plpgsql as $$
begin
  addition.amount := addition.amount
    - weir_private.valid_revocation(addition.bucket, addition.addition_id, amount, addition.amount);
  update weir_private.scheduled_credits s
  set amount = addition.amount, is_waiting = addition.amount > 0
  where s.owner = addition.owner and s.addition_id = addition.addition_id;
  return weir_private.credit_accepted(
    weir_private.open_account(addition.owner, addition.bucket), 0, null);
end
$$;

-- What a chargeback takes: all of the addition but what was revoked before, or expired unused.
create function weir_private.reversible(addition weir_private.credit_entries) returns bigint
language plpgsql stable as $$
begin
  return greatest(0, addition.amount - weir_private.reversed(addition, 'revoke')
    - weir_private.reversed(addition, 'expiry') + (
      select coalesce(sum(r.amount), 0) from weir_private.revived_credit r
      where r.owner = addition.owner and r.grant_id = addition.entry_id));
end
$$;

-- Revokes from an addition that is in the ledger.
create function weir_private.revoke_entry(
  addition weir_private.credit_entries, amount bigint, into_debt boolean, description text,
  metadata jsonb
) returns weir.credit_result language plpgsql as $$
declare
  v_account weir_private.account := weir_private.open_account(addition.owner, addition.bucket);
  v_in_grant bigint := weir_private.left_in_grant(addition.owner, addition.entry_id, null);
  v_result weir.credit_result;
begin
  if into_debt and addition.kind = 'allowance' then
    perform weir_private.bad_argument(
      'not_an_addition', 'an allowance is no payment, so it cannot be revoked into debt');
  end if;
  amount := weir_private.valid_revocation(addition.bucket, addition.entry_id, amount, case
    when into_debt then weir_private.reversible(addition)
    else coalesce(v_in_grant, (
      select a.remaining from weir_private.additions_of(addition.owner, addition.bucket) a
      where a.entry_id = addition.entry_id))
  end);
  if into_debt and amount = weir_private.reversible(addition) then  -- It pays for nothing more.
    delete from weir_private.unused_credit u
    where u.owner = addition.owner and u.bucket = addition.bucket
      and u.grant_id = addition.entry_id;
  end if;
  v_result := weir_private.credit_accepted(
    v_account, -amount, case when amount > 0 then v_account.next_id end);
  if amount > 0 then
    v_account := weir_private.post_entry(
      v_account, 'revoke' collate "C", -amount, description, metadata,
      refers_to => addition.entry_id);
    if v_in_grant > 0 then
      perform weir_private.record_draw(
        addition.owner, v_result.entry_id, addition.entry_id, -least(amount, v_in_grant));
    end if;
    perform weir_private.cover_debt(v_account, v_result.entry_id);
  end if;
  return v_result;
end
$$;

create function weir.revoke_grant(
  owner text, entry_id bigint, amount bigint default null, description text default null,
  metadata jsonb default null, idempotency_key text default null, into_debt boolean default false
) returns setof weir.credit_result
language plpgsql rows 1 security definer set search_path = pg_catalog, pg_temp :by_key as $$
declare
  v_owner text collate "C" := weir_private.valid_key('owner', owner);
  v_request jsonb := weir_private.credit_request(
    case when into_debt then 'reverse' else 'revoke' end, null, amount, entry_id::text);
  v_scheduled weir_private.scheduled_credits;
  v_result weir.credit_result;
begin
  perform weir_private.valid_notes(description, metadata, idempotency_key),
          weir_private.valid_number('amount', coalesce(amount, 1), 1),
          weir_private.open_account(v_owner, 'default' collate "C", ids => 0);
  v_result := weir_private.replay(v_result, v_owner, idempotency_key collate "C", v_request);
  if v_result.replayed is null then
    v_scheduled := weir_private.scheduled_credit(v_owner, entry_id);
    v_result := case when v_scheduled.is_waiting or v_scheduled.amount = 0
      then weir_private.revoke_scheduled(v_scheduled, amount)
      else weir_private.revoke_entry(
        weir_private.find_addition(v_owner, entry_id), amount, into_debt, description, metadata)
    end;
    perform weir_private.remember(v_owner, idempotency_key, v_request, to_jsonb(v_result));
  end if;
  return next v_result;
end
$$;

comment on function weir.revoke_grant is
'Takes back what is left of one addition, or `amount` of that. Neither the guard nor a hold stands
in its way. With `into_debt` it also takes what was spent of it, from other credit or as a debt, as
for a chargeback. An addition that has not started is lowered or called off.';
