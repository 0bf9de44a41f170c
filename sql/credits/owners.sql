-- All of one owner at once: its summary, and its end.

-- A row of a bucket's summary: in its currency, if it has one, and with `every` in words.
create function weir_private.as_summarised(money weir_private.credit_currencies, figures jsonb)
returns jsonb language plpgsql stable as $$
begin
  if figures ? 'every' then
    figures := figures
      || jsonb_build_object('every', weir_private.duration_text((figures ->> 'every')::interval));
  end if;
  return case when money.currency is null then figures
    else weir.in_currency(figures, money.currency, money.bucket) end;
end
$$;

create function weir_private.bucket_summary(owner text, bucket text) returns jsonb
language plpgsql stable as $$
#variable_conflict use_variable
declare
  v_account weir_private.account := weir_private.view_account(owner, bucket, weir_private.now());
  v_money weir_private.credit_currencies := weir_private.find_currency(bucket);
begin
  return weir_private.as_summarised(v_money, jsonb_build_object(
    'currency', v_money.currency, 'balance', v_account.balance,
    'available', v_account.available, 'minimum_balance', v_account.minimum_balance,
    'holds', array(
      select weir_private.as_summarised(v_money, to_jsonb(h)) from weir.credit_holds h
      where h.owner = owner and h.bucket = bucket and h.captured is null
        and h.expires_at > v_account.at order by h.hold_id),
    'allowance', (
      select weir_private.as_summarised(v_money, to_jsonb(a))
      from weir.find_allowance(owner, bucket) a),
    'grants', array(
      select weir_private.as_summarised(v_money, to_jsonb(g))
      from weir.list_grants(owner, bucket) g
      where g.remaining > 0 or g.starts_at > v_account.at order by g.entry_id),
    'budgets', array(
      select weir_private.as_summarised(v_money, to_jsonb(b))
      from weir.list_budgets(owner, bucket) b order by b.spender, b.every),
    'unpaid', (
      select coalesce(sum(u.amount), 0) from weir_private.unpaid_usage u
      where u.owner = owner and u.bucket = bucket)));
end
$$;

create function weir.credit_summary(owner text) returns jsonb
language plpgsql stable security definer set search_path = pg_catalog, pg_temp :by_key
set timezone = 'UTC' set intervalstyle = 'postgres' as $$
declare
  v_owner text collate "C" := weir_private.valid_key('owner', owner);
begin
  return jsonb_build_object(
    'owner', v_owner,
    'subscription', (select to_jsonb(s) from weir.subscriptions s where s.owner = v_owner),
    'values', (select coalesce(jsonb_object_agg(l.name, l.max), '{}')
               from weir_private.limits_of(v_owner) l where l.kind = 'values'),
    'buckets', (
      select coalesce(
        jsonb_object_agg(bucket, weir_private.bucket_summary(v_owner, bucket collate "C")), '{}')
      from unnest(array(
        select b collate "C" from weir.credit_buckets(v_owner) b
        union
        select unnest(o.extras_in) from weir_private.credit_owners o where o.owner = v_owner
        union
        select jsonb_object_keys(o.rules) from weir_private.credit_owners o where o.owner = v_owner
      )) bucket));
end
$$;

comment on function weir.credit_summary is
'One owner in one answer: its `subscription`, its plan''s `values`, and for each of its `buckets`
the `currency`, `balance`, `available`, `minimum_balance`, open `holds`, `allowance`,
`grants` with credit left or to come, `budgets`, and the sum of `unpaid` usage. Money is in whole
units of its currency.';

-- Ends each open hold. One whose work may still report is billed for its last report, as if it had
-- lapsed, so that the rest of that work is not lost.
create function weir_private.end_holds(owner text, at timestamptz) returns void
language plpgsql as $$
#variable_conflict use_variable
declare
  v_hold record;
begin
  for v_hold in
    select h.hold_id, h.bucket, coalesce(r.used, 0) as used, r.is_final is true as is_final
    from weir_private.credit_holds h
    left join weir_private.usage_reports r on r.owner = owner and r.hold_id = h.hold_id
    where h.owner = owner and h.captured is null and h.expires_at > at order by h.hold_id
  loop
    perform weir_private.bill_usage(
      weir_private.new_report(owner, v_hold.hold_id, v_hold.bucket, v_hold.used, v_hold.is_final));
  end loop;
end
$$;

create function weir.close_owner(owner text) returns void
language plpgsql security definer set search_path = pg_catalog, pg_temp :by_key as $$
declare
  v_owner text collate "C" := weir_private.valid_key('owner', owner);
  v_account weir_private.account := weir_private.open_account(v_owner, 'default' collate "C");
  v_allowance weir_private.credit_allowances;
begin
  delete from weir_private.credit_watches w where w.owner = v_owner;
  delete from weir_private.allowance_watches w where w.owner = v_owner;
  delete from weir_private.budget_watches w where w.owner = v_owner;
  perform weir_private.end_holds(v_owner, v_account.at);
  update weir_private.scheduled_credits s set amount = 0, is_waiting = false
  where s.owner = v_owner and s.is_waiting;
  if exists (
    select from weir_private.subscriptions s where s.owner = v_owner
      and weir_private.plan_at(s.earlier_plan, s.plan, s.starts_at, v_account.at) is not null
  ) then
    perform weir_private.change_plan(v_owner, null, null, 'reset', null);
  end if;

  v_account := weir_private.open_account(v_owner, 'default' collate "C");
  for v_allowance in
    select * from weir_private.credit_allowances a
    where a.owner = v_owner and a.period_end > v_account.at
  loop
    v_account.bucket := v_allowance.bucket;
    perform weir_private.end_allowance(v_account, v_allowance, 'reset');
  end loop;
  perform weir_private.catch_up(v_account.owner, v_account.at, not_before => v_account.at);
end
$$;

comment on function weir.close_owner is
'For a customer who has left: ends the owner''s plan, allowances, scheduled additions, watches and
holds, now. Its ledger, its other credit and any debt stay.';

create view weir.credit_owners as
select owner from weir_private.credit_owners;

comment on view weir.credit_owners is
'Every owner that a write has named, also one that has only a hold, a budget or a plan.';
