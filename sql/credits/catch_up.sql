-- Expiries and renewals take effect at their instant, whether or not an entry records them yet.

-- What those that are due by `at`, and not yet recorded, do to the bucket's balance.
create function weir_private.due_change(owner text, bucket text, at timestamptz) returns bigint
language plpgsql stable as $$
begin
  at := least(at, '9999-12-31 00:00+00');
  return (
    select coalesce(sum(r.change), 0)
    from weir_private.credit_allowances a, weir_private.due_renewals(row(a.*), due_change.at) r
    where a.owner = due_change.owner and a.bucket = due_change.bucket and not a.cancelled
  ) - (
    select coalesce(sum(d.amount), 0) from weir_private.due_expiries(owner, at) d
    where d.bucket = due_change.bucket);
end
$$;

create function weir_private.post_expiry(
  account weir_private.account, grant_id bigint, amount bigint
) returns weir_private.account language sql
return weir_private.post_entry(
  account, 'expiry', -amount, refers_to => grant_id, grant_id => grant_id);

-- The first instant after `at` at which anything of the owner's may expire or renew.
create function weir_private.next_credit_event(owner text, at timestamptz) returns timestamptz
language plpgsql stable as $$
begin
  return least(
    'infinity',
    (select min(a.period_end) from weir_private.credit_allowances a
     where a.owner = next_credit_event.owner and not a.cancelled),
    (select min(p.held_until)
     from weir_private.credit_allowances a, weir_private.held_excess(row(a.*)) p
     where a.owner = next_credit_event.owner and not a.cancelled and p.held_until > at),
    (select g.expires_at from weir_private.credit_grants g
     where g.owner = next_credit_event.owner and g.live and g.expires_at > at
     order by g.expires_at limit 1),
    (select min(p.held_until) from weir_private.credit_grants g
     join weir_private.credit_pins p on p.owner = g.owner and p.grant_id = g.grant_id
     where g.owner = next_credit_event.owner and g.live and g.expires_at <= at
       and p.held_until > at));
end
$$;

-- Records what is due by `at`, in all the buckets of a locked owner. Every write does this first,
-- so an entry can bear the instant of the event itself and times still rise. What the call
-- itself has made due bears a time `not_before` its own, or past balances would change.
create function weir_private.catch_up(
  owner text, at timestamptz, renews boolean default true, not_before timestamptz default null
) returns void language plpgsql as $$
declare
  v_row weir_private.credit_owners;
  v_due record;
  v_next_id bigint;
  v_account weir_private.account;
begin
  select * into v_row from weir_private.credit_owners o where o.owner = catch_up.owner;
  v_next_id := v_row.version + 1;

  for v_due in
    select d.bucket, d.expired_at as at, d.grant_id, d.amount, null::bigint as place,
           null::weir_private.renewal as renewal
    from weir_private.due_expiries(owner, at) d
    union all
    select a.bucket, (r.step).at, null, null, r.place, r.step
    from weir_private.credit_allowances a, lateral (
      select step, row_number() over ()
      from weir_private.due_renewals(row(a.*), catch_up.at, each_change => true) step
    ) r (step, place)
    where a.owner = catch_up.owner and not a.cancelled and renews
    order by at, bucket, grant_id, place
  loop
    if v_account.bucket is distinct from v_due.bucket then
      v_account := weir_private.stored_account(v_row, v_due.bucket, v_next_id, v_due.at);
    end if;
    v_account.at := greatest(v_account.at, v_due.at, not_before);
    v_account := case
      when v_due.place is null then
        weir_private.post_expiry(v_account, v_due.grant_id, v_due.amount)
      else weir_private.record_renewal(v_account, v_due.renewal)
    end;
    v_next_id := v_account.next_id;
  end loop;

  update weir_private.credit_owners o
  set version = v_next_id - 1, due_at = weir_private.next_credit_event(catch_up.owner, at)
  where o.owner = catch_up.owner;
  if v_row.rules is not null then
    perform weir_private.review_watches(owner, v_row.version, at);
  end if;
end
$$;

-- A refund or the end of a hold can free credit that is past its date, or beyond a lowered plan,
-- and that goes in the same call. Records it, and returns the bucket's balance. Only a hold's
-- credit `rolls_over`.
create function weir_private.balance_after_expiries(
  account weir_private.account, rolls_over boolean
) returns bigint language plpgsql as $$
begin
  if not rolls_over then
    perform weir_private.catch_up(
      account.owner, account.at, renews => false, not_before => account.at);
  end if;
  if rolls_over or weir_private.has_rule(account.rules, 'allowance') then
    perform weir_private.catch_up(account.owner, account.at, not_before => account.at);
  end if;
  return (select balance from weir_private.ledger_sum(account.owner, account.bucket));
end
$$;
