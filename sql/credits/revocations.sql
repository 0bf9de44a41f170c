-- What is left of one addition now. A grant keeps that figure itself, and an allowance's stands
-- for the current period even before the renewal is recorded. Credit that does not expire
-- is spent oldest first, so what the bucket has of it belongs to the newest such additions:
-- `lasting` is this addition's size, and `newer` that of the ones after it.
create function weir_private.left_of_addition(
  owner text, bucket text, entry_id bigint, lasting numeric, newer numeric
) returns bigint
language plpgsql stable security definer set search_path = pg_catalog, pg_temp as $$
declare
  v_now timestamptz := weir_private.now();
begin
  return coalesce(
    (select n.remaining from weir_private.credit_allowances a, weir_private.allowance_now(a) n
     where a.owner = left_of_addition.owner and a.grant_id = entry_id and not a.cancelled),
    (select g.remaining - (select coalesce(sum(d.amount), 0)
                           from weir_private.due_expiries(left_of_addition.owner, v_now) d
                           where d.grant_id = g.grant_id)
     from weir_private.credit_grants g
     where g.owner = left_of_addition.owner and g.grant_id = left_of_addition.entry_id),
    (select greatest(least(ledger.balance - expiring.total - newer, lasting), 0)
     from weir_private.ledger_sum(owner, bucket) ledger,
          (select coalesce(sum(g.remaining), 0)
           from weir_private.live_grants(owner, bucket, v_now) g) expiring (total)));
end
$$;

-- When a grant expires. An allowance's stands for the current period, as in left_of_addition.
create function weir_private.expiry_of_grant(owner text, grant_id bigint) returns timestamptz
language plpgsql stable security definer set search_path = pg_catalog, pg_temp as $$
begin
  return coalesce(
    (select n.period_end from weir_private.credit_allowances a, weir_private.allowance_now(a) n
     where a.owner = expiry_of_grant.owner and a.grant_id = expiry_of_grant.grant_id
       and not a.cancelled),
    (select g.expires_at from weir_private.credit_grants g
     where g.owner = expiry_of_grant.owner and g.grant_id = expiry_of_grant.grant_id));
end
$$;

-- `lasting` is an addition's size, less what was revoked, if it does not expire.
create view weir_private.additions as
select
  e.owner, e.entry_id, e.bucket, e.amount, e.description, e.metadata, e.created_at, e.expires_at,
  case when e.expires_at is null then e.amount + coalesce(sum(r.amount), 0) else 0 end as lasting
from weir_private.credit_entries as e
left join weir_private.credit_entries as r
  on e.owner = r.owner and e.entry_id = r.refers_to and r.kind = 'revoke'
where e.amount > 0 and e.kind <> 'refund' and (e.kind <> 'allowance' or e.refers_to is null)
group by
  e.owner, e.entry_id, e.bucket, e.amount, e.description, e.metadata, e.created_at, e.expires_at;

create view weir.credit_grants as
select
  owner, entry_id, bucket, amount,
  weir_private.left_of_addition(owner, bucket, entry_id, lasting, newer) as remaining,
  case when expires_at is not null then weir_private.expiry_of_grant(owner, entry_id) end
    as expires_at,
  description, metadata, created_at
from (
  select *, sum(lasting) over (partition by owner, bucket order by entry_id desc) - lasting as newer
  from weir_private.additions
) as ranked;

comment on view weir.credit_grants is
'Every addition, with what is left of it now. `expires_at` is null if it does not expire.';

create function weir.revoke_grant(
  owner text, entry_id bigint, amount bigint default null, description text default null,
  metadata jsonb default null, idempotency_key text default null
) returns setof weir.credit_result
language plpgsql rows 1 security definer set search_path = pg_catalog, pg_temp :by_key as $$
declare
  v_owner text collate "C" := weir_private.valid_key('owner', owner);
  v_addition weir_private.credit_entries := weir_private.find_entry(v_owner, entry_id);
  v_request jsonb := weir_private.credit_request('revoke', null, amount, entry_id::text);
  v_account weir_private.account;
  v_lasting numeric;
  v_newer numeric;
  v_left bigint;
  v_result weir.credit_result;
begin
  perform weir_private.valid_notes(description, metadata, idempotency_key),
          weir_private.valid_number('amount', coalesce(amount, 1), 1);

  v_account := weir_private.open_account(v_owner, v_addition.bucket);
  v_result := weir_private.replay(v_result, v_owner, idempotency_key collate "C", v_request);
  if v_result.replayed then
    return next v_result;
    return;
  end if;

  select a.lasting into v_lasting from weir_private.additions a
  where a.owner = v_owner and a.entry_id = v_addition.entry_id;
  if not found then
    perform weir_private.bad_argument(
      'not_an_addition', format('entry %s is not an addition, so it cannot be revoked', entry_id));
  end if;
  select coalesce(sum(n.lasting), 0) into v_newer from weir_private.additions n
  where v_lasting > 0 and n.owner = v_owner and n.bucket = v_addition.bucket
    and n.entry_id > v_addition.entry_id;
  v_left := weir_private.left_of_addition(v_owner, v_addition.bucket, entry_id, v_lasting, v_newer);
  if amount > v_left then
    perform weir_private.bad_argument(
      'revocation_too_large',
      format('only %s is left of entry %s',
             weir_private.amount_text(weir_private.find_currency(v_account.bucket), v_left),
             entry_id),
      jsonb_build_object('remaining', v_left));
  end if;

  amount := coalesce(amount, v_left);
  v_result := weir_private.credit_accepted(
    v_account, -amount, case when amount > 0 then v_account.next_id end);
  if amount > 0 then
    perform weir_private.post_entry(
      v_account, 'revoke' collate "C", -amount, description, metadata, refers_to => entry_id,
      grant_id => case when v_addition.expires_at is not null then entry_id end);
  end if;

  perform weir_private.remember(v_owner, idempotency_key, v_request, to_jsonb(v_result));
  return next v_result;
end
$$;

comment on function weir.revoke_grant is
'Takes back what is left of one addition, or `amount` of that, and leaves the others alone. Neither
the guard nor a hold stands in its way. What was already spent stays spent.';
