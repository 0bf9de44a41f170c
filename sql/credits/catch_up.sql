-- Recording the steps of due.sql. Every write does this first, so an entry can bear the instant of
-- its event, and times still rise.

-- The first instant after `at` at which anything of the owner's may happen by itself.
create function weir_private.next_credit_event(owner text, at timestamptz) returns timestamptz
language plpgsql stable as $$
#variable_conflict use_variable
begin
  return least(
    'infinity',
    (select min(weir_private.next_boundary(a)) from weir_private.credit_allowances a
     where a.owner = owner),
    (select min(p.held_until) from weir_private.credit_allowances a
     join weir_private.credit_pins p on p.owner = owner and p.grant_id = a.grant_id
     where a.owner = owner and weir_private.excess(a) > 0 and p.held_until > at),
    (select g.expires_at from weir_private.credit_grants g
     where g.owner = owner and g.live and g.expires_at > at order by g.expires_at limit 1),
    (select min(p.held_until) from weir_private.credit_grants g
     join weir_private.credit_pins p on p.owner = owner and p.grant_id = g.grant_id
     where g.owner = owner and g.live and g.expires_at <= at and p.held_until > at),
    (select min(s.starts_at) from weir_private.scheduled_credits s
     where s.owner = owner and s.is_waiting),
    (select s.budgets_due_at from weir_private.subscriptions s where s.owner = owner));
end
$$;

-- Records a step that is an entry, at the account's time.
create function weir_private.post_step(account weir_private.account, step weir_private.step)
returns weir_private.account language plpgsql as $$
declare
  v_addition weir_private.scheduled_credits;
begin
  if step.kind = 'add' then
    update weir_private.scheduled_credits s set is_waiting = false
    where s.owner = account.owner and s.addition_id = step.addition_id returning * into v_addition;
  end if;
  if step.grant_id = account.next_id then
    perform weir_private.open_grant(
      account, step.expires_at, v_addition.priority, v_addition.category, step.kind = 'allowance');
  end if;
  return weir_private.post_entry(
    account, step.kind, step.amount, v_addition.description, v_addition.metadata,
    refers_to => coalesce(step.addition_id, nullif(step.grant_id, account.next_id)),
    grant_id => step.grant_id,
    extras => weir_private.new_extras(
      expires_at => step.expires_at, category => v_addition.category,
      rolled_over => nullif(step.rolled_over, 0)));
end
$$;

-- Records what a step does besides an entry. `last_id` is the owner's from before all the steps.
create function weir_private.store_step(owner text, step weir_private.step, last_id bigint)
returns void language plpgsql as $$
declare
  v_allowance weir_private.credit_allowances := step.allowance;
begin
  case step.kind
  when 'expiry' then
    perform weir_private.keep_unused(
      owner, step.bucket, step.grant_id, step.since, step.at,
      -step.amount - coalesce(step.rolled_over, 0));
  when 'repayment' then
    perform weir_private.record_draw(owner, step.entry_id, step.grant_id, step.amount, true);
  when 'idle' then
    update weir_private.credit_grants g set expires_at = step.expires_at
    where g.owner = store_step.owner and g.grant_id = step.grant_id;
    perform weir_private.keep_unused(
      owner, step.bucket, step.grant_id, step.since, step.at, step.amount, v_allowance.anchor,
      v_allowance.every, v_allowance.time_zone);
  when 'state' then
    v_allowance.grant_id := step.grant_id;
    v_allowance.counts_after := coalesce(v_allowance.counts_after, last_id);
    perform weir_private.store_allowance(v_allowance);
  else
    null;
  end case;
end
$$;

-- Records what is due by `at`, in all the buckets of a locked owner. What the call itself has made
-- due bears a time `not_before` its own, or past balances would change.
create function weir_private.catch_up(
  owner text, at timestamptz, not_before timestamptz default null
) returns void language plpgsql as $$
declare
  v_row weir_private.credit_owners;
  v_step weir_private.step;
  v_last_id bigint;
  v_account weir_private.account;
begin
  select * into v_row from weir_private.credit_owners o where o.owner = catch_up.owner;
  for v_step in select * from weir_private.due_steps(owner, v_row.version, at, not_before) loop
    if weir_private.is_entry(v_step.kind) then
      if v_account.bucket is distinct from v_step.bucket then
        v_account := weir_private.stored_account(v_row, v_step.bucket, v_step.entry_id, v_step.at);
      end if;
      v_account.at := v_step.at;
      v_account.next_id := v_step.entry_id;
      v_account := weir_private.post_step(v_account, v_step);
    end if;
    perform weir_private.store_step(owner, v_step, v_row.version);
    v_last_id := coalesce(v_step.entry_id, v_last_id);
  end loop;
  delete from weir_private.credit_pins p where p.owner = catch_up.owner and p.held_until <= at;
  perform weir_private.carry_due_budgets(owner, at);

  update weir_private.credit_owners o
  set version = coalesce(v_last_id, o.version),
      due_at = weir_private.next_credit_event(catch_up.owner, at)
  where o.owner = catch_up.owner;
  if v_row.rules is not null then
    perform weir_private.review_watches(owner, v_row.version, at);
  end if;
end
$$;

-- The end of a hold, a refund or new terms can leave credit that is past its date, or beyond the
-- terms, and that goes in the same call. Records it, and returns the bucket's balance.
create function weir_private.settled_balance(account weir_private.account) returns bigint
language plpgsql as $$
begin
  perform weir_private.catch_up(account.owner, account.at, not_before => account.at);
  return (select balance from weir_private.ledger_sum(account.owner, account.bucket));
end
$$;
